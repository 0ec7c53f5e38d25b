//! The flags that lead to etcd.

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use http::Uri;
use muster_rpc::client::{plain_channel, tls_channel};
use muster_rpc::credentials::foreign_client_config;
use tonic::transport::Channel;

const DEFAULT_PORT: u16 = 2379;

/// Where etcd is, and how to prove who we are.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct EtcdFlags {
    /// Keep the objects in this etcd cluster and not in an embedded file
    #[arg(long, value_name = "URL[,URL...]", value_delimiter = ',', value_parser = member_url)]
    pub etcd: Vec<Uri>,
    /// Certificate authority of an etcd with https:// URLs
    #[arg(long, value_name = "FILE", requires = "etcd")]
    pub etcd_cafile: Option<PathBuf>,
    /// Client certificate for etcd
    #[arg(long, value_name = "FILE", requires_all = ["etcd_keyfile", "etcd_cafile"])]
    pub etcd_certfile: Option<PathBuf>,
    /// Key of that certificate
    #[arg(long, value_name = "FILE", requires = "etcd_certfile")]
    pub etcd_keyfile: Option<PathBuf>,
}

fn member_url(text: &str) -> Result<Uri, &'static str> {
    let is_plain_address = |url: &Uri| {
        url.authority().is_some_and(|authority| {
            let rest = authority.as_str().strip_prefix(authority.host());
            url.path() == "/"
                && !authority.host().is_empty()
                && (rest == Some("") || (rest.is_some() && url.port().is_some()))
        })
    };
    let url = text
        .parse()
        .ok()
        .filter(|url: &Uri| matches!(url.scheme_str(), Some("http" | "https")) && is_plain_address(url));
    url.ok_or("expected http://HOST:PORT or https://HOST:PORT")
}

impl EtcdFlags {
    pub(super) fn channel(&self, url: &Uri) -> Result<Channel> {
        let host = url.host().with_context(|| format!("{url} has no host"))?;
        let address = format!("{host}:{}", url.port_u16().unwrap_or(DEFAULT_PORT));
        match (url.scheme_str(), &self.etcd_cafile) {
            (Some("https"), Some(ca)) => {
                let own = self.etcd_certfile.as_deref().zip(self.etcd_keyfile.as_deref());
                tls_channel(foreign_client_config(ca, own)?, host.trim_matches(['[', ']']), &[address])
            }
            (Some("https"), None) => bail!("{url} needs --etcd-cafile"),
            (_, Some(_)) => bail!("--etcd-cafile is set, but {url} does not use https"),
            (_, None) => plain_channel(&address),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_http_urls_of_a_host_are_members() {
        for good in ["http://127.0.0.1:2379", "https://etcd", "http://[::1]:1/"] {
            assert!(member_url(good).is_ok(), "{good}");
        }
        for bad in [
            "",
            "127.0.0.1:2379",
            "unix:///a",
            "http://a/path",
            "http://a:99999",
            "http://user:secret@a:1",
            "http://:1",
        ] {
            assert!(member_url(bad).is_err(), "{bad}");
        }
    }
}
