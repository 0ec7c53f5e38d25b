//! What a runtime can tell of its containers' use of the node, and of the images that it could do without.

use std::path::PathBuf;

use anyhow::Result;

use super::Uid;
use crate::stats::storage::Size;

/// Of one run. One that has ended uses no CPU and no memory.
#[derive(Clone, Debug, Default)]
pub struct Usage {
    /// As its cgroup's name has it, if it has one.
    pub id: String,
    pub uid: Uid,
    pub container: String,
    pub is_running: bool,
    pub cpu_nanoseconds: u64,
    pub working_set_bytes: u64,
    /// Without any file cache.
    pub rss_bytes: u64,
    /// Unset where it takes another call to know.
    pub tasks: Option<u64>,
    pub writable_layer: Size,
}

#[tonic::async_trait]
pub trait Meter: Send + Sync {
    /// Of all the node's runs.
    async fn usage(&self) -> Result<Vec<Usage>>;

    /// A run's processes and threads.
    async fn tasks(&self, run: &Usage) -> Result<u64> {
        Ok(run.tasks.unwrap_or(0))
    }
}

#[tonic::async_trait]
pub trait ImageStore: Send + Sync {
    /// Where the images and the writable layers are.
    fn folder(&self) -> Option<PathBuf>;

    /// Remembers that a registry has this image.
    async fn note_pulled(&self, name: &str) -> Result<()>;

    /// The IDs of the images that can be pulled again, and that no container and none of these names needs. The one
    /// that was pulled longest ago comes first.
    async fn unused(&self, wanted: &[String]) -> Result<Vec<String>>;

    async fn remove(&self, id: &str) -> Result<()>;
}
