//! The only write path: authorization, validation, versions, durability and watches.
//!
//! ```text
//! service --> writer --> write (decides, in order) --> journal --> backend
//!    |                                                    |
//!    +--> state (objects, history, watchers) <--- once durable
//! ```

mod access;
mod backend;
mod claims;
mod journal;
mod leaders;
mod policy;
mod record;
mod service;
mod state;
mod tenure;
#[cfg(test)]
mod testing;
mod watch;
mod write;
mod writer;

use std::path::PathBuf;

use anyhow::Result;
use muster_proto::v1::store_service_server::StoreServiceServer;
use muster_rpc::ServiceFlags;
use muster_rpc::files::DirectoryLock;

use crate::backend::Backend;
use crate::backend::etcd::Etcd;
pub use crate::backend::etcd::EtcdFlags;
use crate::backend::file::DataFile;
use crate::journal::Journal;
use crate::policy::Policy;
use crate::service::StoreApi;
use crate::writer::Writer;

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    service: ServiceFlags,
    /// Keep the objects in an embedded file in this folder
    #[arg(long, value_name = "DIR", required_unless_present = "etcd", conflicts_with = "etcd")]
    data_dir: Option<PathBuf>,
    #[command(flatten)]
    etcd: EtcdFlags,
    /// Where other replicas on the same etcd reach this one [default: the address that it listens on]
    #[arg(long, value_name = "HOST:PORT", value_parser = muster_rpc::flags::host_and_port)]
    advertise_address: Option<String>,
    #[command(flatten)]
    policy: Policy,
}

pub async fn run(args: Args) -> Result<()> {
    let (_, server) = args.service.open()?;
    match &args.data_dir {
        Some(folder) => {
            let _lock = DirectoryLock::take(folder)?;
            serve(server, DataFile::new(folder), args.policy).await
        }
        None => serve(server, Etcd::connect(&args.etcd).await?, args.policy).await,
    }
}

async fn serve(server: muster_rpc::Server, backend: impl Backend, policy: Policy) -> Result<()> {
    let (mut writer, writes) = Writer::new(Journal::open(backend).await?, policy);
    writer.create_system_objects().await?;
    let api = StoreApi::new(writer.state().clone(), writes, writer.leaders().clone());
    server.with(StoreServiceServer::new(api)).run_with(writer.run()).await
}
