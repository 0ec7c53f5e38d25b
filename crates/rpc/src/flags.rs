//! The flags that services share.

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::Result;

use crate::{Credentials, Server, listen};

/// A service's own address and identity.
#[derive(Debug, clap::Args)]
pub struct ServiceFlags {
    /// Address of this service's gRPC server
    #[arg(long, value_name = "IP:PORT")]
    pub listen: SocketAddr,
    /// Folder that holds this service's ca.crt, tls.crt and tls.key
    #[arg(long, value_name = "DIR")]
    pub credentials: PathBuf,
}

impl ServiceFlags {
    /// Loads the credentials and takes the port.
    pub fn open(&self) -> Result<(Credentials, Server)> {
        let credentials = Credentials::load(&self.credentials)?;
        let server = Server::new(listen(self.listen)?, &credentials)?;
        Ok((credentials, server))
    }
}

/// Where the store is.
#[derive(Debug, clap::Args)]
pub struct StoreFlags {
    /// Addresses of the store, tried in turn
    #[arg(long, value_name = "HOST:PORT", value_delimiter = ',', required = true, value_parser = host_and_port)]
    pub store: Vec<String>,
}

fn host_and_port(text: &str) -> Result<String, &'static str> {
    match text.rsplit_once(':') {
        Some((host, port)) if !host.is_empty() && !host.contains('/') && port.parse::<u16>().is_ok() => {
            Ok(text.to_owned())
        }
        _ => Err("expected HOST:PORT"),
    }
}
