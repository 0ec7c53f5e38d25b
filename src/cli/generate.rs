//! Shell completions and manual pages, made from the command line's own definition.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap_complete::Shell;
use serde_json::json;

use crate::console;

#[derive(Debug, clap::Args)]
pub struct CompletionsArgs {
    /// The shell
    shell: Shell,
}

#[derive(Debug, clap::Args)]
pub struct ManArgs {
    /// The folder that gets muster.1, and a page for each command
    dir: PathBuf,
}

pub fn completions(CompletionsArgs { shell }: CompletionsArgs) -> Result<()> {
    // The generator panics if a write fails, and so gets a buffer.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut super::command(), "muster", &mut script);
    let script = String::from_utf8(script)?;
    console::answer(script.trim_end(), json!({"shell": shell.to_string(), "script": script}))
}

pub fn man(ManArgs { dir }: ManArgs) -> Result<()> {
    clap_mangen::generate_to(super::command(), &dir).with_context(|| format!("cannot write to {}", dir.display()))
}
