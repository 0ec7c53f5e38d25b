//! Compiles `proto/` for the `muster-proto` crate, with protox so that no system `protoc` is needed.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::{env, fs};

use prost::Message;
use prost_types::FileDescriptorSet;
use prost_types::field_descriptor_proto::Type;

fn main() -> Result<(), Box<dyn Error>> {
    let root = Path::new(&env::var("CARGO_MANIFEST_DIR")?).join("../../proto");
    println!("cargo::rerun-if-changed={}", root.display());
    let mut files =
        fs::read_dir(root.join("muster/v1"))?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
    files.retain(|file| file.extension().is_some_and(|extension| extension == "proto"));
    files.sort();

    let descriptors = protox::compile(files, [root])?;
    fs::write(PathBuf::from(env::var("OUT_DIR")?).join("descriptors.bin"), descriptors.encode_to_vec())?;
    let generator = tonic_prost_build::configure().bytes(".").btree_map(".").codec_path("crate::codec::Frugal");
    generator.compile_fds(with_json_as_bytes(descriptors))?;
    Ok(())
}

/// `string` and `bytes` are the same on the wire. Fields named `json` stay strings for grpcurl and other clients, and
/// become shared `Bytes` in Rust, so that one stored object goes to every watcher without a copy of its own.
fn with_json_as_bytes(mut descriptors: FileDescriptorSet) -> FileDescriptorSet {
    let messages = descriptors.file.iter_mut().flat_map(|file| &mut file.message_type);
    for field in messages.flat_map(|message| &mut message.field).filter(|field| field.name() == "json") {
        field.set_type(Type::Bytes);
    }
    descriptors
}
