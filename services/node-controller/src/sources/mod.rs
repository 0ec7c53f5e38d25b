//! Nodes that come from `--machines` or from a provider.

mod entry;
mod flags;
mod machine;
mod planner;
mod poller;
mod provider;
#[cfg(test)]
mod tests;
mod view;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use muster_control::{Controller, Mirror, Outcome, Plan, Recorder, Store};
use muster_objects::well_known::NODES;
use muster_proto::v1::{Collection, Write};
use muster_rpc::Service;
use tokio::time::Instant;

pub use self::flags::SourceFlags;
use self::planner::{Planner, Policy};
use self::poller::{News, Poller};
use self::provider::Provider;
use self::view::Node;
pub use self::view::Voice;
use crate::fleet::Name;

/// A provider whose settings have been checked.
pub struct Source {
    provider: Arc<dyn Provider>,
    flags: SourceFlags,
}

impl Source {
    /// None if nodes come only by joining.
    pub fn open(flags: &SourceFlags) -> Result<Option<Self>> {
        let provider = provider::configured(flags)?;
        if let Some(name) = flags.cloud_provider.filter(|_| flags.machines().next().is_some()) {
            tracing::warn!(provider = name.as_str(), "--cloud-provider overrides --machines, which is ignored");
        }
        Ok(provider.map(|provider| Self { provider, flags: flags.clone() }))
    }
}

/// Keeps the Nodes in step with the source for one term. `silence` is how long a kubelet may take to answer.
pub async fn run(source: Option<&Source>, store: &Store, silence: Duration) -> Infallible {
    let Some(Source { provider, flags }) = source else { return std::future::pending().await };
    let registrar = Registrar {
        nodes: Mirror::new(store, Collection::all(NODES)),
        poller: Poller::new(provider.clone(), flags.node_sync_period, flags.minion_regexp.clone()),
        planner: Planner::new(Policy::new(flags, silence)),
        recorder: Recorder::start(store, Service::NodeController.name(), ""),
        began: Instant::now(),
    };
    muster_control::run(registrar, store).await
}

/// Connects the [`Planner`] to the store, the provider and the clock.
struct Registrar {
    nodes: Mirror<Node>,
    poller: Poller,
    planner: Planner,
    recorder: Recorder,
    began: Instant,
}

impl Controller for Registrar {
    type Key = Name;
    const DELETIONS_PERISH: bool = true;

    async fn observe(&mut self) -> Vec<Name> {
        tokio::select! {
            changes = self.nodes.changed() => {
                changes.into_iter().map(|change| self.planner.changed(change, self.began.elapsed())).collect()
            }
            news = self.poller.next() => match news {
                News::Listed(machines) => self.planner.listed(machines, &self.nodes),
                News::Failed => {
                    self.planner.provider_failed();
                    Vec::new()
                }
                News::Resolved(name, addresses) => Vec::from_iter(self.planner.resolved(name, addresses)),
            },
        }
    }

    fn versions(&self) -> impl Iterator<Item = (&str, Option<u64>)> {
        [(NODES, self.nodes.version())].into_iter()
    }

    fn plan(&mut self, name: &Name, _: Timestamp) -> Plan {
        self.planner.plan(name, &self.nodes, self.began.elapsed())
    }

    fn applied(&mut self, name: &Name, _: &[Write], outcomes: &[Outcome]) {
        if let Some(event) = self.planner.applied(name, outcomes, self.began.elapsed()) {
            tracing::info!(node = ?name, reason = event.reason, message = ?event.message);
            self.recorder.record(event.subject, event.severity, event.reason, event.message);
        }
    }
}
