//! The sources of machines, and their settings.

mod dns;
mod docker;
mod exec;

use std::fs::File;
use std::io::Read;
use std::net::{IpAddr, ToSocketAddrs};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::flags::{ProviderName, SourceFlags};
use super::machine::Machine;

const MAX_CONFIG_BYTES: u64 = 64 * 1024;
/// Bounds what a daemon or a command may answer.
const MAX_LIST_BYTES: usize = 16 * 1024 * 1024;
/// Of what a daemon or a command says about a failure.
const MAX_COMPLAINT_BYTES: usize = 1000;

/// Both calls end within a deadline of their own.
#[tonic::async_trait]
pub trait Provider: Send + Sync {
    /// Every machine, or an error. Part of a list would read as if the rest were gone.
    async fn list(&self) -> Result<Vec<Machine>>;

    /// The IPv4 addresses of a machine's `host`, by default from the system's resolver.
    async fn resolve(&self, host: &str) -> Result<Vec<IpAddr>> {
        let (host, (answer, answered)) = (host.to_owned(), tokio::sync::oneshot::channel());
        // It cannot be cancelled, so on one of the runtime's threads it would hold up the process's exit.
        std::thread::Builder::new().spawn(move || answer.send((host, 0).to_socket_addrs()))?;
        Ok(answered.await??.map(|address| address.ip()).filter(IpAddr::is_ipv4).collect())
    }
}

/// `--machines`.
struct Fixed(Vec<Machine>);

#[tonic::async_trait]
impl Provider for Fixed {
    async fn list(&self) -> Result<Vec<Machine>> {
        Ok(self.0.clone())
    }
}

pub fn configured(flags: &SourceFlags) -> Result<Option<Arc<dyn Provider>>> {
    let Some(name) = flags.cloud_provider else {
        let machines: Vec<_> = flags.machines().map(Machine::at).collect();
        return Ok(if machines.is_empty() { None } else { Some(Arc::new(Fixed(machines))) });
    };
    let file = flags.cloud_config.as_deref();
    let provider = open(name, file).with_context(|| match file {
        Some(file) => format!("--cloud-config {}", file.display()),
        None => format!("--cloud-provider {} needs a --cloud-config", name.as_str()),
    });
    provider.map(Some)
}

fn open(name: ProviderName, file: Option<&Path>) -> Result<Arc<dyn Provider>> {
    let mut text = String::new();
    if let Some(file) = file {
        File::open(file)?.take(MAX_CONFIG_BYTES + 1).read_to_string(&mut text)?;
        ensure!(text.len() as u64 <= MAX_CONFIG_BYTES, "it is larger than {MAX_CONFIG_BYTES} bytes");
    }
    let file = std::path::absolute(file.unwrap_or(Path::new("/")))?;
    let folder = file.parent().unwrap_or(&file);
    Ok(match name {
        ProviderName::Docker => Arc::new(docker::Docker::new(settings(&text)?)?),
        ProviderName::Dns => Arc::new(dns::Dns::new(settings(&text)?, folder)?),
        ProviderName::Exec => Arc::new(exec::Exec::new(settings(&text)?, folder)?),
    })
}

/// A file with nothing but comments sets nothing.
fn settings<T: DeserializeOwned>(text: &str) -> Result<T> {
    let is_blank = text.lines().map(str::trim).all(|line| line.is_empty() || line.starts_with('#'));
    if is_blank {
        return Ok(serde_json::from_value(Value::Object(Default::default()))?);
    }
    let options = serde_saphyr::options! { with_snippet: false };
    serde_saphyr::from_str_with_options(text, options).map_err(|error| anyhow!("{error}"))
}

#[cfg(test)]
mod tests {
    use super::super::flags::tests::parse;
    use super::*;

    /// The provider that a file with these settings gives.
    pub fn provider(name: &str, settings: &str) -> Result<(Arc<dyn Provider>, tempfile::TempDir), String> {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("cloud.yaml");
        std::fs::write(&file, settings).unwrap();
        let flags = parse(&["--cloud-provider", name, "--cloud-config", file.to_str().unwrap()]).unwrap();
        configured(&flags).map(|provider| (provider.unwrap(), folder)).map_err(|error| format!("{error:#}"))
    }

    pub async fn list(name: &str, settings: &str) -> Result<Vec<Machine>, String> {
        let (provider, _folder) = provider(name, settings).unwrap();
        provider.list().await.map_err(|error| format!("{error:#}"))
    }

    #[test]
    fn bad_settings_are_named_at_the_start() {
        let cases = [
            ("docker", "lable: a", "lable"),
            ("docker", "label: ''", "label"),
            ("docker", "host: ssh://a", "unix://"),
            ("docker", "host: tcp://a", "HOST:PORT"),
            ("dns", "# nothing", "either a or srv"),
            ("dns", "{a: a.test, srv: b.test}", "either a or srv"),
            ("dns", "a: a..test", "a..test"),
            ("dns", "{a: a.test, servers: [b.test]}", "b.test"),
            ("dns", "{a: a.test, resolvConf: absent}", "absent"),
            ("dns", "{a: a.test, resolvConf: cloud.yaml}", "no nameserver"),
            ("exec", "", "command"),
            ("exec", "command: []", "command"),
            ("exec", "command: ls -l", "line 1"),
            ("exec", "command: [no-such-program]", "no-such-program"),
            ("exec", "command: [./cloud.yaml]", "executable"),
            ("exec", "{command: [sh], timeout: soon}", "timeout"),
            ("exec", "{", "line 1"),
            ("exec", &"#".repeat(70_000), "larger"),
        ];
        for (name, settings, complaint) in cases {
            let error = provider(name, settings).err().unwrap();
            assert!(error.starts_with("--cloud-config /") && error.contains(complaint), "{error}");
        }
        let error = parse(&["--cloud-provider=exec"]).unwrap().check().unwrap_err();
        assert_eq!(error.to_string(), "--cloud-provider exec needs a --cloud-config");
    }

    #[tokio::test]
    async fn a_machine_is_found_by_its_name() {
        assert!(configured(&parse(&["--machines="]).unwrap()).unwrap().is_none());
        let fixed = configured(&parse(&["--machines=LocalHost,192.0.2.1"]).unwrap()).unwrap().unwrap();
        let machines = fixed.list().await.unwrap();
        assert_eq!((&machines[1].host, &*machines[1].addresses[0].address), (&None, "192.0.2.1"));
        let found = fixed.resolve(machines[0].host.as_ref().unwrap()).await.unwrap();
        assert_eq!(found[0].to_string(), "127.0.0.1");
    }
}
