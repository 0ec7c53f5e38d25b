//! Builds the Dockerfile's images with no registry, on bases made of programs that this machine has installed.

mod bases;
mod docker;
mod tree;

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use xtask::{output, release_binary, workspace};

use self::bases::Base;

/// The Dockerfile's targets that every cluster needs.
const TARGETS: &[&str] = &[
    "bootstrap",
    "store",
    "gateway",
    "node-controller",
    "replication-controller",
    "controllers",
    "scheduler",
    "node",
    "etcd",
];
const REPOSITORY: &str = "muster.local";

#[derive(clap::Args)]
pub struct Args {
    /// Use this `muster` executable, and do not build the release one.
    #[arg(long, value_name = "FILE")]
    binary: Option<PathBuf>,
    /// The images' tag, which docker-compose.yml reads from MUSTER_TAG.
    #[arg(long, env = "MUSTER_TAG", default_value = "latest")]
    tag: String,
}

pub fn run(args: &Args) -> Result<()> {
    println!("{}", build(&prepare(args.binary.clone())?, &args.tag)?.join("\n"));
    Ok(())
}

/// Checks for all that a build needs, and gives the executable: the one given, or else a new release build.
pub fn prepare(binary: Option<PathBuf>) -> Result<PathBuf> {
    // Whatever is missing should show before a build of several minutes.
    docker::check()?;
    bases::check_installed()?;
    let binary = binary.map_or_else(release_binary, Ok)?;
    let version = output(Command::new(std::path::absolute(&binary)?).arg("--version"))?;
    ensure!(version.starts_with("muster "), "{} is not a muster executable", binary.display());
    Ok(binary)
}

/// Gives the images' names.
pub fn build(binary: &Path, tag: &str) -> Result<Vec<String>> {
    let mut bases = vec![bases::build(binary)?, bases::service(binary)?, bases::node(binary)?, bases::etcd()?];
    // The first stage gets a name too, so that it can be removed by its tag like the rest.
    let mut targets = [&["build"], TARGETS].concat();
    match bases::jaeger() {
        Ok(base) => {
            bases.push(base);
            targets.push("jaeger");
        }
        Err(why) => eprintln!("warning: no image for the jaeger profile: {why:#}"),
    }
    let arguments = bases.iter().map(|base| provide(base, tag)).collect::<Result<Vec<_>>>()?;
    let build_one = |target| {
        let image = format!("{REPOSITORY}/{target}:{tag}");
        docker::build(workspace(), target, &image, &arguments).map(|()| image)
    };
    targets.into_iter().map(build_one).collect()
}

/// Imports a base unless Docker has it already, and gives the build argument that names it.
fn provide(base: &Base, tag: &str) -> Result<String> {
    let image = format!("{REPOSITORY}/{}-base:{tag}", base.name);
    let fingerprint = base.tree.fingerprint(&base.settings)?;
    if docker::fingerprint(&image).as_ref() != Some(&fingerprint) {
        docker::import(&base.tree, &base.settings, &fingerprint, &image)?;
    }
    Ok(format!("{}_BASE={image}", base.name.to_uppercase()))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn the_targets_are_those_that_compose_builds() {
        let named = include_str!("../../../docker-compose.yml").lines().filter_map(|line| line.split_once("target: "));
        let named: BTreeSet<_> = named.map(|(_, target)| target.trim_end_matches('}')).collect();
        assert_eq!(named, TARGETS.iter().copied().chain(["jaeger"]).collect());
    }
}
