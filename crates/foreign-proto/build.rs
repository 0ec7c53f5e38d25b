//! Compiles the etcd and CRI protos that the `etcd-client` and `k8s-cri` crates ship, and that of device plugins.

use std::env;
use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=Cargo.toml");
    let metadata = cargo_metadata()?;
    for (package, file) in [("etcd-client", "etcd/api/etcdserverpb/rpc.proto"), ("k8s-cri", "v1.proto")] {
        let mut descriptors = protox::compile([file], [source_of(&metadata, package)?.join("proto")])?;
        for file in &mut descriptors.file {
            // Their comments are not written for rustdoc.
            file.source_code_info = None;
        }
        tonic_prost_build::configure().build_server(false).bytes(".").compile_fds(descriptors)?;
    }
    println!("cargo::rerun-if-changed=proto");
    tonic_prost_build::configure().btree_map(".").compile_fds(protox::compile(["device_plugin.proto"], ["proto"])?)?;
    Ok(())
}

fn cargo_metadata() -> Result<Value, Box<dyn Error>> {
    let output = Command::new(env::var("CARGO")?).args(["metadata", "--format-version=1"]).output()?;
    if !output.status.success() {
        return Err(format!("`cargo metadata` failed: {}", String::from_utf8_lossy(&output.stderr)).into());
    }
    Ok(serde_json::from_slice(&output.stdout)?)
}

fn source_of(metadata: &Value, package: &str) -> Result<PathBuf, String> {
    let mut packages = metadata["packages"].as_array().into_iter().flatten();
    let manifest = packages.find(|each| each["name"] == package).and_then(|found| found["manifest_path"].as_str());
    let folder = manifest.and_then(|manifest| Path::new(manifest).parent());
    folder.map(Path::to_owned).ok_or_else(|| format!("`cargo metadata` does not list {package}"))
}
