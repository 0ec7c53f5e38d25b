//! Every version of a resource's objects, from `muster get --watch`.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Child;

use anyhow::{Result, ensure};
use serde_json::{Deserializer, Value};
use xtask::rig::{Replicated, wait_for};

pub struct Watch {
    resource: &'static str,
    child: Child,
    file: PathBuf,
}

impl Watch {
    /// Returns once it has shown the objects that are there.
    pub fn start(cluster: &Replicated, resource: &'static str, present: usize) -> Result<Self> {
        let file = cluster.project.path(&format!("{resource}.history"));
        let child =
            cluster.muster(&["get", resource, "--watch", "--output=json"]).stdout(File::create(&file)?).spawn()?;
        let watch = Self { resource, child, file };
        wait_for("a watch to start", || {
            ensure!(watch.versions()?.len() >= present, "it has not listed the {resource}");
            Ok(())
        })?;
        Ok(watch)
    }

    pub fn finish(mut self) -> Result<Vec<Value>> {
        ensure!(self.child.try_wait()?.is_none(), "the watch of {} broke, so alarms went uncounted", self.resource);
        self.versions()
    }

    /// The last one may be half written.
    fn versions(&self) -> Result<Vec<Value>> {
        Ok(Deserializer::from_slice(&fs::read(&self.file)?).into_iter().map_while(Result::ok).collect())
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
