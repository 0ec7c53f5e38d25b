//! The only write path: authorization, validation, versions, durability and watches.
//!
//! ```text
//! service --> writer --> write (decides, in order) --> journal --> backend
//!    |                                                    |
//!    +--> state (objects, history, watchers) <--- once durable
//! ```
//!
//! `replica` decides whether this process runs the writer, or feeds its state from the process that does.

mod access;
mod audit;
mod backend;
mod backup;
mod claims;
mod journal;
mod leaders;
mod lease;
mod policy;
mod record;
mod replica;
mod service;
#[doc(hidden)]
pub mod simulated;
mod state;
mod tenure;
#[cfg(test)]
mod testing;
mod tokens;
mod watch;
mod write;
mod writer;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use muster_proto::v1::backup_service_server::BackupServiceServer;
use muster_proto::v1::replica_service_server::ReplicaServiceServer;
use muster_proto::v1::store_service_server::StoreServiceServer;
use muster_rpc::files::DirectoryLock;
use muster_rpc::{Server, ServiceFlags};

use crate::audit::Audit;
use crate::backend::Backend;
pub use crate::backend::encrypted::{ENCRYPTION_KEY_FILE, provide_encryption_key};
use crate::backend::encrypted::{Encrypted, Key};
use crate::backend::etcd::Etcd;
pub use crate::backend::etcd::EtcdFlags;
use crate::backend::file::DataFile;
use crate::backup::BackupApi;
pub use crate::claims::parse_ports;
use crate::policy::Policy;
use crate::replica::{Replica, ReplicaApi, Seat};
use crate::service::StoreApi;

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    service: ServiceFlags,
    /// Keep the objects in an embedded file in this folder
    #[arg(long, value_name = "DIR", required_unless_present = "etcd", conflicts_with = "etcd")]
    data_dir: Option<PathBuf>,
    #[command(flatten)]
    etcd: EtcdFlags,
    /// Encrypt stored Secrets with the key in this file: 32 bytes in base64, the same for every replica
    #[arg(long, value_name = "FILE")]
    encryption_key_file: Option<PathBuf>,
    /// Where other replicas on the same etcd reach this one [default: the address that it listens on]
    #[arg(long, value_name = "HOST:PORT", value_parser = muster_rpc::flags::host_and_port)]
    advertise_address: Option<String>,
    /// Add a JSON line to this file for each write, with who asked and how it ended
    #[arg(long, value_name = "FILE")]
    audit_log_path: Option<PathBuf>,
    #[command(flatten)]
    policy: Policy,
}

pub async fn run(args: Args) -> Result<()> {
    let (credentials, server) = args.service.open()?;
    let seat = Seat::new(credentials, args.advertise_address.unwrap_or(server.address()?.to_string()));
    let audit = Audit::new(args.audit_log_path);
    let key = args.encryption_key_file.as_deref().map(Key::load).transpose()?;
    if key.is_none() {
        tracing::warn!("Secrets are stored unencrypted, since there is no --encryption-key-file");
    }
    match &args.data_dir {
        Some(folder) => {
            let _lock = DirectoryLock::take(folder)?;
            serve(server, seat, Encrypted::new(DataFile::new(folder), key), args.policy, audit).await
        }
        None => serve(server, seat, Encrypted::new(Etcd::connect(&args.etcd).await?, key), args.policy, audit).await,
    }
}

async fn serve(server: Server, seat: Arc<Seat>, backend: impl Backend, policy: Policy, audit: Audit) -> Result<()> {
    let server = if backend.share().is_some() { server.shedding(seat.shedding.clone()) } else { server };
    let mut replica = std::pin::pin!(Replica::new(seat.clone(), backend, policy).run());
    tokio::select! {
        ended = &mut replica => return ended,
        () = seat.opened() => {}
    }
    server
        .with(StoreServiceServer::new(StoreApi::new(seat.clone(), audit)))
        .with(BackupServiceServer::new(BackupApi::new(seat.clone())))
        .with(ReplicaServiceServer::new(ReplicaApi::new(seat)))
        .run_with(replica)
        .await
}
