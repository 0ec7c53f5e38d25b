//! Each pod's folder under the data directory, `pods/UID`, and the logs in it.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::Uid;
use crate::machine::mounts;
use crate::support::{blocking, names_in};

#[derive(Clone)]
pub struct PodFolders(PathBuf);

impl PodFolders {
    pub fn new(data_dir: &Path) -> Self {
        Self(data_dir.join("pods"))
    }

    pub fn root(&self) -> &Path {
        &self.0
    }

    pub fn of(&self, uid: &str) -> PathBuf {
        self.0.join(uid)
    }

    pub fn logs(&self, uid: &str) -> PathBuf {
        self.of(uid).join("logs")
    }

    /// Relative to [`Self::logs`].
    pub fn log_name(container: &str, attempt: u32) -> String {
        format!("{container}/{attempt}.log")
    }

    pub fn log_file(&self, uid: &str, container: &str, attempt: u32) -> PathBuf {
        self.logs(uid).join(Self::log_name(container, attempt))
    }

    /// A run's termination message lies beside its log, and goes with it.
    pub fn message_file(log_file: &Path) -> PathBuf {
        log_file.with_extension("message")
    }

    /// Makes room for a run's log. Of the container's other logs, only that of the run before it stays.
    pub fn prepare_log(&self, uid: &str, container: &str, attempt: u32) -> Result<()> {
        let folder = self.logs(uid).join(container);
        fs::create_dir_all(&folder).with_context(|| format!("creating {folder:?}"))?;
        let kept = format!("{}.", i64::from(attempt) - 1);
        for name in names_in(&folder)?.iter().filter(|name| !name.starts_with(&kept)) {
            fs::remove_file(folder.join(name)).with_context(|| format!("removing {name:?} from {folder:?}"))?;
        }
        Ok(())
    }

    pub async fn list(&self) -> Result<Vec<Uid>> {
        let root = self.0.clone();
        blocking(move || Ok(names_in(&root)?.into_iter().map(Uid::from).collect())).await
    }

    pub async fn remove(&self, uid: &str) -> Result<()> {
        let folder = self.of(uid);
        blocking(move || mounts::remove_folder(&folder)).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::folder_with;

    #[test]
    fn a_new_run_keeps_only_the_previous_runs_log() {
        let logs = ["0.log", "1.log", "1.log.1", "11.log"].map(|name| format!("pods/u/logs/main/{name}"));
        let data_dir = folder_with(&logs.each_ref().map(|name| (name.as_str(), "")));
        let folders = PodFolders::new(data_dir.path());
        folders.prepare_log("u", "main", 2).unwrap();
        let mut left = names_in(&folders.logs("u").join("main")).unwrap();
        left.sort();
        assert_eq!(left, ["1.log", "1.log.1"]);
    }
}
