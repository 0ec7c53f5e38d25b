//! Hands the runtime its pods' addresses: from a flag or the Node, and from a file while the store is away.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};

use crate::machine::network::PodRange;
use crate::runtime::Runtime;
use crate::support::blocking;

pub struct RangeKeeper {
    /// By `--pod-cidr`.
    pub given: Option<PodRange>,
    file: PathBuf,
    in_use: Option<PodRange>,
}

impl RangeKeeper {
    pub fn new(data_dir: &Path, given: Option<PodRange>) -> Self {
        Self { given, file: data_dir.join("pod-range"), in_use: None }
    }

    pub fn has_range(&self) -> bool {
        self.in_use.is_some()
    }

    /// Takes up the range that is known without the store, if any.
    pub async fn resume(&mut self, runtime: &dyn Runtime) -> Result<()> {
        if let Some(given) = self.given {
            return self.take_up(runtime, given).await.context("--pod-cidr");
        }
        let saved = tokio::fs::read_to_string(&self.file).await.ok().and_then(|text| text.trim().parse().ok());
        if let Some(saved) = saved {
            match runtime.use_pod_range(saved).await {
                Ok(()) => self.in_use = Some(saved),
                // The Node may have another by now.
                Err(error) => tracing::warn!(error = format!("{error:#}"), "cannot use the last pod range"),
            }
        }
        Ok(())
    }

    /// `assigned` is the Node's `spec.podCIDR`, which may be empty.
    pub async fn follow(&mut self, runtime: &dyn Runtime, assigned: &str) -> Result<()> {
        if assigned.is_empty() {
            return Ok(());
        }
        let range = assigned.parse().map_err(|why| anyhow!("the Node's spec.podCIDR, {assigned:?}, {why}"))?;
        ensure!(
            self.given.is_none_or(|given| given == range),
            "--pod-cidr differs from the Node's own range, {range}: leave the flag out, or delete the Node"
        );
        if self.in_use == Some(range) { Ok(()) } else { self.take_up(runtime, range).await }
    }

    async fn take_up(&mut self, runtime: &dyn Runtime, range: PodRange) -> Result<()> {
        runtime.use_pod_range(range).await?;
        self.in_use = Some(range);
        let (file, text) = (self.file.clone(), format!("{range}\n"));
        let save = move || match std::fs::read_to_string(&file) {
            Ok(saved) if saved == text => Ok(()),
            _ => muster_rpc::files::replace_durably(&file, text.as_bytes()),
        };
        // Without the file, a restart only has to wait for the store.
        if let Err(error) = blocking(save).await {
            tracing::warn!(error = format!("{error:#}"), "cannot save the pod range");
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::Wakes;
    use crate::runtime::process::Processes;
    use crate::testing::folder_with;

    async fn start(data_dir: &Path, given: Option<&str>) -> (RangeKeeper, Processes) {
        let runtime = Processes::open(data_dir, crate::logs::Rotation::default(), Wakes::default()).unwrap();
        let mut keeper = RangeKeeper::new(data_dir, given.map(|text| text.parse().unwrap()));
        keeper.resume(&runtime).await.unwrap();
        (keeper, runtime)
    }

    #[tokio::test]
    async fn a_node_waits_for_its_range_once_and_then_remembers_it() {
        let folder = folder_with(&[]);
        let (mut keeper, runtime) = start(folder.path(), None).await;
        keeper.follow(&runtime, "").await.unwrap();
        assert!(runtime.problem().unwrap().contains("spec.podCIDR"));
        keeper.follow(&runtime, "10.244.7.0/24").await.unwrap();
        assert_eq!((runtime.problem(), start(folder.path(), None).await.1.problem()), (None, None));
    }

    #[tokio::test]
    async fn a_flag_that_contradicts_the_node_is_refused() {
        let folder = folder_with(&[]);
        let (mut keeper, runtime) = start(folder.path(), Some("10.244.1.0/24")).await;
        keeper.follow(&runtime, "10.244.1.0/24").await.unwrap();
        assert!(keeper.follow(&runtime, "10.244.2.0/24").await.unwrap_err().to_string().contains("10.244.2.0/24"));
    }
}
