//! Wires one node together, real or simulated: its agent, its server and its registration.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use muster_rpc::Server;

use crate::agent::Agent;
use crate::logs::Changes;
use crate::registration::Registration;
use crate::runtime::Wakes;

/// The first answer waits this long for the watch on the node's pods, so that a restart does not look like a lost link.
const FIRST_LIST_PATIENCE: Duration = Duration::from_secs(1);

pub struct Node {
    pub agent: Arc<Agent>,
    pub server: Server,
    pub wakes: Wakes,
    pub log_changes: Changes,
    /// Beside those that say what the node is.
    pub labels: Vec<(String, String)>,
}

impl Node {
    /// Runs until the server fails or the store refuses the node. `starting` is dropped once the store has been tried.
    pub async fn run(self, starting: impl Send) -> Result<()> {
        let Self { agent, server, wakes, log_changes, labels: extra_labels } = self;
        let (store, machine) = (&agent.store, &*agent.machine);
        machine.set_runtime_version(&agent.runtime.version());
        let mut address = server.address()?;
        if address.ip().is_unspecified() {
            address.set_ip(machine.address);
        }
        let mut labels = machine.labels();
        labels.extend(extra_labels);

        let mut feed = agent.feed();
        if let Ok(first) = tokio::time::timeout(FIRST_LIST_PATIENCE, feed.next()).await {
            agent.take_in(first);
        }
        drop(starting);
        tokio::select! {
            ended = crate::server::with_services(server, agent.clone(), log_changes).serve() => ended,
            ended = Registration { store, machine, address, labels }.keep() => ended,
            ended = agent.follow(feed, wakes) => ended,
        }
    }
}
