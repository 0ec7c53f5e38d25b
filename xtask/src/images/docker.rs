//! The few things asked of the `docker` command.

use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::bases::DOCKER;
use super::output;
use super::tree::Tree;

const FINGERPRINT_LABEL: &str = "local.muster.base";

pub fn check() -> Result<()> {
    output(Command::new(DOCKER.find()?).arg("version")).map(drop).context("cannot reach the Docker daemon")
}

/// That of the files from which an image was imported, if the image exists.
pub fn fingerprint(image: &str) -> Option<String> {
    let format = format!("--format={{{{index .Config.Labels {FINGERPRINT_LABEL:?}}}}}");
    Some(output(Command::new("docker").args(["image", "inspect", &format, image])).ok()?.trim().to_owned())
}

pub fn import(tree: &Tree, settings: &[&str], fingerprint: &str, image: &str) -> Result<()> {
    let mut docker = Command::new("docker");
    docker.arg("import").arg(format!("--change=LABEL {FINGERPRINT_LABEL}={fingerprint}"));
    docker.args(settings.iter().map(|setting| format!("--change={setting}"))).args(["-", image]);
    feed(&mut docker, tree).with_context(|| format!("cannot import {image}"))
}

pub fn build(root: &Path, target: &str, image: &str, arguments: &[String]) -> Result<()> {
    // The sources stay out: the binary is in a base, and so an edit does not empty the builder's cache.
    let mut context = Tree::default();
    for file in ["Dockerfile", "docker/node-entrypoint.sh"] {
        context.copy(root.join(file), file);
    }
    let mut docker = Command::new("docker");
    docker.args(["build", "--quiet", "--force-rm", "--target", target, "--tag", image]);
    docker.args(arguments.iter().map(|argument| format!("--build-arg={argument}"))).arg("-");
    feed(&mut docker, &context).with_context(|| format!("cannot build {image}"))
}

/// Runs a command with a tar archive as its input.
fn feed(command: &mut Command, tree: &Tree) -> Result<()> {
    let (reader, writer) = io::pipe()?;
    let child = command.stdin(reader).stdout(Stdio::null()).stderr(Stdio::piped()).spawn()?;
    // The command holds a copy of the pipe's other end, which would hide a child that has stopped reading.
    command.stdin(Stdio::null());
    let mut writer = BufWriter::new(writer);
    let written = tree.write(&mut writer).and_then(|()| Ok(writer.flush()?));
    drop(writer);
    let done = child.wait_with_output()?;
    ensure!(done.status.success(), "{}", String::from_utf8_lossy(&done.stderr).trim());
    written
}
