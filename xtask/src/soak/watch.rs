//! Every version of a resource's objects, from `muster get --watch`.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Command};

use anyhow::{Result, ensure};
use serde_json::{Deserializer, Value};
use xtask::rig::{Replicated, wait_for};

pub struct Watch {
    resource: &'static str,
    command: Command,
    child: Child,
    file: PathBuf,
    breaks: usize,
}

impl Watch {
    /// Returns once it has shown the objects that are there.
    pub fn start(cluster: &Replicated, resource: &'static str, present: usize) -> Result<Self> {
        let file = cluster.project.path(&format!("{resource}.history"));
        let mut command = cluster.muster(&["get", resource, "--watch", "--output=json"]);
        let child = command.stdout(File::create(&file)?).spawn()?;
        let mut watch = Self { resource, command, child, file, breaks: 0 };
        wait_for("a watch to start", || {
            watch.keep_alive()?;
            ensure!(watch.versions()?.len() >= present, "it has not listed the {resource}");
            Ok(())
        })?;
        Ok(watch)
    }

    /// A starved gateway may end a watch. The next one starts with the state of that moment.
    pub fn keep_alive(&mut self) -> Result<()> {
        if self.child.try_wait()?.is_some() {
            self.breaks += 1;
            self.child = self.command.spawn()?;
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<Vec<Value>> {
        self.keep_alive()?;
        if self.breaks > 0 {
            println!("The watch of {} broke {} times, so the counts below may be low", self.resource, self.breaks);
        }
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
