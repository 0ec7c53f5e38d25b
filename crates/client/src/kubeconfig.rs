//! Writing and reading kubeconfigs.

use std::fs;
use std::path::Path;

use anyhow::{Context, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use muster_objects::well_known::DEFAULT_NAMESPACE;
use serde_json::Value;

use crate::manifest::parse_documents;
use crate::output::text;

/// The cluster extension whose `servers` are tried when `server` does not answer. kubectl passes over it.
const FAILOVER_EXTENSION: &str = "muster.io/failover";

/// A kubeconfig that holds its certificates and key, so that it can be copied elsewhere.
pub fn kubeconfig_text(server_url: &str, ca_pem: &str, cert_pem: &str, key_pem: &str) -> String {
    failover_kubeconfig_text(&[server_url.into()], ca_pem, cert_pem, key_pem)
}

/// As [`kubeconfig_text`], with a context for each gateway: `muster`, `muster-2` and so on.
pub fn failover_kubeconfig_text(urls: &[String], ca_pem: &str, cert_pem: &str, key_pem: &str) -> String {
    let [ca, cert, key] = [ca_pem, cert_pem, key_pem].map(|pem| BASE64_STANDARD.encode(pem));
    let (mut contexts, mut clusters) = (String::new(), String::new());
    for (url, number) in urls.iter().zip(1..) {
        let name = if number == 1 { "muster".into() } else { format!("muster-{number}") };
        let server = Value::from(url.as_str());
        contexts += &format!("- name: {name}\n  context:\n    cluster: {name}\n    user: muster-admin\n");
        clusters +=
            &format!("- name: {name}\n  cluster:\n    server: {server}\n    certificate-authority-data: {ca}\n");
        if urls.len() > 1 {
            let servers = Value::from(urls);
            clusters += &format!(
                "    extensions:\n    - name: {FAILOVER_EXTENSION}\n      extension:\n        servers: {servers}\n"
            );
        }
    }
    format!(
        "\
apiVersion: v1
kind: Config
current-context: muster
contexts:
{contexts}clusters:
{clusters}users:
- name: muster-admin
  user:
    client-certificate-data: {cert}
    client-key-data: {key}
"
    )
}

/// A kubeconfig's current context.
pub struct Kubeconfig {
    pub server: String,
    /// The URLs of the cluster's other gateways.
    pub failover: Vec<String>,
    /// The name to expect in the server's certificate, where that is not the URL's host.
    pub server_name: Option<String>,
    pub ca_pem: Vec<u8>,
    pub cert_and_key_pem: Option<(Vec<u8>, Vec<u8>)>,
    pub token: Option<String>,
    pub namespace: String,
}

impl Kubeconfig {
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let documents = parse_documents(&fs::read(path)?)?;
        let config = &documents.first().context("it is empty")?.value;
        ensure!(config["current-context"].is_string(), "it has no current-context");
        let context = entry(config, "context", &config["current-context"])?;
        let (cluster, user) =
            (entry(config, "cluster", &context["cluster"])?, entry(config, "user", &context["user"])?);
        // To pass over one of these would be to act as someone else, or by another route, than the file says.
        for (section, setting) in [(user, "exec"), (user, "auth-provider"), (user, "as"), (cluster, "proxy-url")] {
            ensure!(section[setting].is_null(), "{setting:?} is not supported: use kubectl with this file");
        }
        let folder = path.parent().unwrap_or(path);
        let cert_and_key_pem = match (pem(user, "client-certificate", folder)?, pem(user, "client-key", folder)?) {
            (Some(cert), Some(key)) => Some((cert, key)),
            (None, None) => None,
            _ => bail!("its user needs both a client-certificate and a client-key"),
        };
        let server = cluster["server"].as_str().context("its cluster has no server")?;
        let extension = entry(cluster, "extension", &FAILOVER_EXTENSION.into()).unwrap_or(&Value::Null);
        let others = extension["servers"].as_array().into_iter().flatten().map(text).filter(|url| *url != server);
        Ok(Self {
            server: server.into(),
            failover: others.map(Into::into).collect(),
            server_name: cluster["tls-server-name"].as_str().map(Into::into),
            ca_pem: pem(cluster, "certificate-authority", folder)?
                .context("its cluster has no certificate-authority")?,
            cert_and_key_pem,
            token: user["token"].as_str().map(Into::into),
            namespace: context["namespace"]
                .as_str()
                .filter(|name| !name.is_empty())
                .unwrap_or(DEFAULT_NAMESPACE)
                .into(),
        })
    }
}

fn entry<'a>(config: &'a Value, kind: &str, name: &Value) -> anyhow::Result<&'a Value> {
    let mut entries = config[format!("{kind}s")].as_array().into_iter().flatten();
    let found = entries.find(|entry| entry["name"] == *name);
    Ok(&found.with_context(|| format!("it has no {kind} named {:?}", text(name)))?[kind])
}

/// A setting that is either embedded or a path from the kubeconfig's folder.
fn pem(section: &Value, setting: &str, folder: &Path) -> anyhow::Result<Option<Vec<u8>>> {
    if let Some(data) = section[format!("{setting}-data")].as_str() {
        return BASE64_STANDARD.decode(data.trim()).map(Some).with_context(|| format!("{setting}-data is not base64"));
    }
    let Some(path) = section[setting].as_str().map(|path| folder.join(path)) else { return Ok(None) };
    fs::read(&path).map(Some).with_context(|| format!("cannot read its {setting} {}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> anyhow::Result<Kubeconfig> {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("ca.pem"), "from a file").unwrap();
        fs::write(folder.path().join("config"), text).unwrap();
        Kubeconfig::read(&folder.path().join("config"))
    }

    fn sample() -> String {
        kubeconfig_text("https://[::1]:6443", "ca\n", "cert\n", "key\n")
    }

    #[test]
    fn a_written_kubeconfig_reads_back() {
        let config = read(&sample()).unwrap();
        assert_eq!((config.server.as_str(), config.namespace.as_str()), ("https://[::1]:6443", "default"));
        assert_eq!(config.ca_pem, b"ca\n");
        assert_eq!(config.cert_and_key_pem, Some((b"cert\n".into(), b"key\n".into())));
    }

    #[test]
    fn each_gateways_context_fails_over_to_the_others() {
        let text = failover_kubeconfig_text(&["https://a", "https://b", "https://c"].map(Into::into), "ca", "", "");
        let config = read(&text.replace("current-context: muster", "current-context: muster-2")).unwrap();
        assert_eq!(config.server, "https://b");
        assert_eq!(config.failover, ["https://a", "https://c"]);
    }

    #[test]
    fn paths_start_at_the_kubeconfigs_folder() {
        let config = read(&sample().replace("authority-data: Y2EK", "authority: ca.pem")).unwrap();
        assert_eq!(config.ca_pem, b"from a file");
    }

    #[test]
    fn a_setting_that_would_be_ignored_or_is_missing_is_named() {
        let why = |text: String| read(&text).err().unwrap().to_string();
        assert!(why(sample() + "    as: someone\n").contains("\"as\" is not supported"));
        assert!(why(sample().replace("user: muster-admin", "user: ghost")).contains("no user named \"ghost\""));
        assert!(why(String::new()).contains("empty"));
    }
}
