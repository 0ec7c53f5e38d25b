//! What the tasks share with the compose tests.

pub mod rig;

use std::process::Command;

use anyhow::{Context, Result, ensure};

/// What a command that must succeed prints.
pub fn output(command: &mut Command) -> Result<String> {
    let done = command.output().with_context(|| format!("cannot run {}", command.get_program().display()))?;
    ensure!(done.status.success(), "{command:?} failed: {}", String::from_utf8_lossy(&done.stderr).trim());
    Ok(String::from_utf8_lossy(&done.stdout).trim().to_owned())
}
