//! Frees disk space at no cost to any running pod.

use anyhow::Result;
use k8s_openapi::api::core::v1::Pod;

use crate::agent::{Agent, Bound};
use crate::logs;
use crate::pod::history;
use crate::pod::spec::{PodExt, image_of};
use crate::runtime::{PodFolders, Uid};
use crate::stats::storage::Storage;
use crate::support::blocking;

/// A finished pod keeps logs that are smaller than this, since they are worth more than their room.
const SMALL_FOLDER_BYTES: u64 = 1 << 20;

/// Removes what is left of finished pods, and each container's run before the present one. Their statuses stay.
pub async fn dead_containers(agent: &Agent, folders: &PodFolders, pods: &[Bound]) -> Result<()> {
    let mut outcome = Ok(());
    for pod in pods {
        outcome = outcome.and(dead_containers_of(agent, folders, pod).await);
    }
    outcome
}

async fn dead_containers_of(agent: &Agent, folders: &PodFolders, bound: &Bound) -> Result<()> {
    let (uid, pod) = (&bound.uid, serde_json::from_slice::<Pod>(&bound.json)?);
    let seen = agent.runtime.observe(uid, Some(&pod)).await?;
    if bound.is_finished {
        if seen.runs.iter().any(|run| run.may_be_running()) {
            return Ok(());
        }
        agent.clear_away(uid).await?;
        let is_large = Storage::measure(folders, uid, &[]).await?.ephemeral().bytes >= SMALL_FOLDER_BYTES;
        return if is_large { agent.runtime.forget(uid).await } else { Ok(()) };
    }
    for run in &seen.runs {
        let (_, last) = history::recorded(&pod, &run.container);
        if run.exit().is_some() && last.is_some_and(|last| last.id == run.id) {
            agent.runtime.remove(uid, &run.id).await?;
            let log = folders.log_file(uid, &run.container, run.attempt);
            blocking(move || Ok(logs::remove(&log)?)).await?;
        }
    }
    Ok(())
}

/// Removes everything of a pod that has been evicted.
pub async fn remains(agent: &Agent, uid: &Uid) -> Result<()> {
    agent.clear_away(uid).await?;
    agent.runtime.forget(uid).await
}

/// The images that a pod may yet start a container from.
pub fn wanted_images(pods: &[Bound]) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for bound in pods.iter().filter(|pod| !pod.is_finished) {
        let pod: Pod = serde_json::from_slice(&bound.json)?;
        names.extend(pod.containers().map(|(_, container)| image_of(container).to_owned()));
    }
    names.sort();
    names.dedup();
    Ok(names)
}
