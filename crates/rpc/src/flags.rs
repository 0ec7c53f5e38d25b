//! The flags that services share.

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::{Credentials, Server, files, listen, renewal};

/// A service's own address and identity.
#[derive(Debug, clap::Args)]
pub struct ServiceFlags {
    /// Address of this service's gRPC server
    #[arg(long, value_name = "IP:PORT")]
    pub listen: SocketAddr,
    /// Folder that holds this service's ca.crt, tls.crt and tls.key
    #[arg(long, value_name = "DIR")]
    pub credentials: PathBuf,
    /// Addresses of the node controller, which renews the certificate. The credentials' folder must be writable
    #[arg(long, value_name = "HOST:PORT[,...]", value_parser = address_list)]
    pub renew_from: Option<String>,
}

impl ServiceFlags {
    /// Loads the credentials, takes the port, and from then on keeps the certificate fresh.
    pub fn open(&self) -> Result<(Credentials, Server)> {
        let credentials = Credentials::load(&self.credentials)?;
        let server = Server::new(listen(self.listen)?, &credentials)?;
        if let Some(address) = self.renew_from.clone() {
            files::check_writable(&self.credentials).context("--renew-from needs to save each new certificate")?;
            let own = credentials.clone();
            let ask = move |public_key| renewal::ask(own.clone(), address.clone(), public_key);
            tokio::spawn(renewal::keep_fresh(credentials.clone(), self.credentials.clone(), ask));
        }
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

/// Reads addresses that are separated by commas, and keeps them so.
pub fn address_list(text: &str) -> Result<String, &'static str> {
    text.split(',').try_for_each(|address| host_and_port(address).map(drop)).map(|()| text.to_owned())
}

/// Reads a flag such as `store.example.com:6445`.
pub fn host_and_port(text: &str) -> Result<String, &'static str> {
    match text.rsplit_once(':') {
        Some((host, port)) if !host.is_empty() && !host.contains('/') && port.parse::<u16>().is_ok() => {
            Ok(text.to_owned())
        }
        _ => Err("expected HOST:PORT"),
    }
}
