//! Wires one node together, real or simulated: its agent, its server and its registration.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use muster_rpc::{Credentials, Server};
use tokio::sync::Notify;
use tokio::time::timeout;

use crate::agent::Agent;
use crate::logs::Changes;
use crate::pod_range::RangeKeeper;
use crate::registration::Registration;
use crate::runtime::Wakes;

/// The first answer waits this long for the watch on the node's pods, so that a restart does not look like a lost link.
const FIRST_LIST_PATIENCE: Duration = Duration::from_secs(1);
/// It waits as long again for a new node's pod range, so that the node is Ready at its first probe.
const RANGE_PATIENCE: Duration = Duration::from_secs(1);

pub struct Node {
    pub agent: Arc<Agent>,
    pub server: Server,
    pub credentials: Credentials,
    pub wakes: Wakes,
    pub log_changes: Changes,
    /// Beside those that say what the node is.
    pub labels: Vec<(String, String)>,
    /// Unset on a simulated node.
    pub range: Option<RangeKeeper>,
    pub is_joined: bool,
}

impl Node {
    /// Runs until the server fails or the store refuses the node. `starting` is dropped once the store has been tried.
    pub async fn run(self, starting: impl Send) -> Result<()> {
        let Self { agent, server, credentials, wakes, log_changes, labels: extra_labels, mut range, is_joined } = self;
        let (store, machine, runtime) = (&agent.store, &*agent.machine, &*agent.runtime);
        if let Some(range) = &mut range {
            Box::pin(range.resume(runtime)).await?;
        }
        machine.set_runtime_version(&agent.runtime.version());
        let mut address = server.address()?;
        if address.ip().is_unspecified() {
            address.set_ip(machine.address);
        }
        let mut labels = machine.labels();
        labels.extend(extra_labels);

        let mut feed = agent.feed();
        if let Ok(first) = timeout(FIRST_LIST_PATIENCE, feed.next()).await {
            agent.take_in(first);
        }
        drop(starting);
        let equipped = &Notify::new();
        let serving = async {
            let _ = timeout(RANGE_PATIENCE, equipped.notified()).await;
            crate::server::with_services(server, &credentials, agent.clone(), log_changes).serve().await
        };
        let proxy = agent.proxy.get().map(|proxy| proxy.address);
        let registration = Registration { is_joined, store, machine, address, proxy, labels, runtime, range, equipped };
        tokio::select! {
            ended = serving => ended,
            ended = registration.keep() => ended,
            ended = agent.follow(feed, wakes) => ended,
            () = Box::pin(agent.keep_saved()) => Ok(()),
            () = Box::pin(agent.keep_static_pods()) => Ok(()),
        }
    }
}
