//! The containers' use of the node, as the runtime measures it.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use muster_foreign_proto::cri::{
    ContainerStats, ContainerStatsFilter, ContainerStatusRequest, ListContainerStatsRequest, UInt64Value,
};

use super::client::{call_if_present, call_within};
use super::config::{NODE_LABEL, UID_LABEL};
use super::observer::{Observer, pid_in};
use crate::machine::cgroup::Cgroups;
use crate::runtime::{Meter, Usage};
use crate::stats::storage::Size;
use crate::support::blocking;

/// A runtime that hangs must not keep the node's conditions waiting for long.
const STATS_TIMEOUT: Duration = Duration::from_secs(15);

#[tonic::async_trait]
impl Meter for Observer {
    async fn usage(&self) -> Result<Vec<Usage>> {
        let label_selector = [(NODE_LABEL.into(), self.node.clone())].into();
        let filter = Some(ContainerStatsFilter { label_selector, ..ContainerStatsFilter::default() });
        let request = ListContainerStatsRequest { filter };
        let answer = call_within(STATS_TIMEOUT, self.client.runtime().list_container_stats(request)).await?;
        Ok(answer.stats.into_iter().filter_map(usage).collect())
    }

    /// CRI does not count them, but the cgroup of the container's first process does.
    async fn tasks(&self, run: &Usage) -> Result<u64> {
        let request = ContainerStatusRequest { container_id: run.id.clone(), verbose: true };
        let status = call_if_present(STATS_TIMEOUT, self.client.runtime().container_status(request)).await?;
        let Some(pid) = status.and_then(|status| pid_in(&status.info)) else { return Ok(0) };
        let id = run.id.clone();
        blocking(move || Ok(Cgroups::of(Path::new("/"), &pid.to_string()).tasks_of(&id).unwrap_or(0))).await
    }
}

fn usage(stats: ContainerStats) -> Option<Usage> {
    let number = |value: Option<UInt64Value>| value.map_or(0, |value| value.value);
    let (attributes, cpu) = (stats.attributes?, stats.cpu.and_then(|cpu| cpu.usage_core_nano_seconds));
    let (memory, layer) = (stats.memory.unwrap_or_default(), stats.writable_layer.unwrap_or_default());
    Some(Usage {
        id: attributes.id,
        uid: attributes.labels.get(UID_LABEL)?.as_str().into(),
        container: attributes.metadata?.name,
        is_running: number(cpu) > 0,
        cpu_nanoseconds: number(cpu),
        working_set_bytes: number(memory.working_set_bytes),
        rss_bytes: number(memory.rss_bytes.or(memory.working_set_bytes)),
        tasks: None,
        writable_layer: Size { bytes: number(layer.used_bytes), inodes: number(layer.inodes_used) },
    })
}
