//! The flags that say where nodes come from, besides joining.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::ValueEnum;
use muster_objects::Quantity;
use muster_objects::names::{check_dns_label, check_dns_subdomain};
use regex_lite::Regex;

/// Leaves room in a DNS name for the suffix that a certificate adds.
const MAX_NAME_LENGTH: usize = 230;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum ProviderName {
    /// Containers with a label
    Docker,
    /// A and SRV records
    Dns,
    /// A command that prints JSON
    Exec,
}

impl ProviderName {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Docker => "docker",
            Self::Dns => "dns",
            Self::Exec => "exec",
        }
    }
}

#[derive(Clone, Debug, clap::Args)]
pub struct SourceFlags {
    /// Host names or IPv4 addresses of machines to register as nodes
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = machine)]
    machines: Vec<String>,
    /// Thousandths of a CPU that a registered node has until its kubelet reports
    #[arg(long, value_name = "N", default_value_t = 1000, value_parser = clap::value_parser!(u32).range(1..))]
    pub(super) node_milli_cpu: u32,
    /// Memory that a registered node has until its kubelet reports
    #[arg(long, value_name = "QUANTITY", default_value = "3Gi", value_parser = amount)]
    pub(super) node_memory: Quantity,
    /// Port at which a registered node's kubelet is expected, until it announces another
    #[arg(long, value_name = "N", default_value_t = 10250, value_parser = clap::value_parser!(u16).range(1..))]
    pub(super) node_kubelet_port: u16,
    /// How many times a refused registration is tried again
    #[arg(long, value_name = "N", default_value_t = 10)]
    pub(super) register_retry_count: u32,
    /// Time between two looks at the provider or at DNS, and between two tries to register a node
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = sync_period)]
    pub(super) node_sync_period: Duration,
    /// Where to get the list of nodes, in place of --machines
    #[arg(long, value_name = "NAME")]
    pub(super) cloud_provider: Option<ProviderName>,
    /// The provider's settings, in YAML or JSON
    #[arg(long, value_name = "FILE", requires = "cloud_provider")]
    pub(super) cloud_config: Option<PathBuf>,
    /// Take only those of the provider's nodes in whose names this is found
    #[arg(
        long,
        visible_alias = "node-regexp",
        value_name = "REGEXP",
        allow_hyphen_values = true,
        requires = "cloud_provider"
    )]
    pub(super) minion_regexp: Option<Regex>,
}

impl SourceFlags {
    /// Fails as a node controller with these flags would at its start. It asks no provider anything.
    pub fn check(&self) -> anyhow::Result<()> {
        super::provider::configured(self).map(drop)
    }

    pub(super) fn machines(&self) -> impl Iterator<Item = &str> {
        self.machines.iter().map(String::as_str).filter(|name| !name.is_empty())
    }

    /// The flags, each with its value, that give a node controller these settings.
    pub fn to_args(&self) -> Vec<(&'static str, OsString)> {
        let texts = [
            ("--machines", Some(Vec::from_iter(self.machines()).join(",")).filter(|names| !names.is_empty())),
            ("--node-milli-cpu", Some(self.node_milli_cpu.to_string())),
            ("--node-memory", Some(self.node_memory.to_string())),
            ("--node-kubelet-port", Some(self.node_kubelet_port.to_string())),
            ("--register-retry-count", Some(self.register_retry_count.to_string())),
            ("--node-sync-period", Some(humantime::format_duration(self.node_sync_period).to_string())),
            ("--cloud-provider", self.cloud_provider.map(|name| name.as_str().into())),
            ("--minion-regexp", self.minion_regexp.as_ref().map(Regex::to_string)),
        ];
        let config = self.cloud_config.as_ref().map(|file| std::path::absolute(file).unwrap_or_else(|_| file.clone()));
        let texts = texts.into_iter().filter_map(|(flag, value)| Some((flag, value?.into())));
        texts.chain(config.map(|file| ("--cloud-config", file.into()))).collect()
    }
}

/// A host's name as that of its Node.
pub fn node_name(host: &str) -> Result<String, String> {
    let name = host.strip_suffix('.').unwrap_or(host).to_ascii_lowercase();
    if name.len() > MAX_NAME_LENGTH {
        return Err(format!("a node's name must be no more than {MAX_NAME_LENGTH} characters"));
    }
    let spelled = check_dns_subdomain(&name).and_then(|()| name.split('.').try_for_each(check_dns_label));
    spelled.map_err(|why| format!("the name {host:?} {why}")).map(|()| name)
}

/// An empty entry passes, so that a script may give an empty list or end one with a comma.
fn machine(text: &str) -> Result<String, String> {
    if text.trim().is_empty() { Ok(String::new()) } else { node_name(text.trim()) }
}

fn amount(text: &str) -> Result<Quantity, &'static str> {
    text.parse().ok().filter(|amount: &Quantity| amount.millis() > 0).ok_or("expected an amount above 0, such as 3Gi")
}

fn sync_period(text: &str) -> Result<Duration, String> {
    let time = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    let sensible = Duration::from_millis(10)..=Duration::from_secs(24 * 3600);
    if sensible.contains(&time) { Ok(time) } else { Err("must be between 10ms and 24h".into()) }
}

#[cfg(test)]
pub mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct Command {
        #[command(flatten)]
        flags: SourceFlags,
    }

    pub fn parse(words: &[&str]) -> Result<SourceFlags, String> {
        let command = Command::try_parse_from([&["muster"], words].concat());
        command.map(|command| command.flags).map_err(|error| error.to_string())
    }

    #[test]
    fn flags_are_passed_on_unchanged() {
        let every = "--machines=A.Test.,,b, --node-milli-cpu=1 --node-memory=2G --node-kubelet-port=3 \
            --register-retry-count=4 --node-sync-period=90s --cloud-provider=dns --cloud-config=/c --node-regexp=-a$";
        for (words, count) in [(Vec::new(), 5), (every.split(' ').collect(), 9)] {
            let args = parse(&words).unwrap().to_args();
            let again: Vec<_> = args.iter().flat_map(|(flag, value)| [*flag, value.to_str().unwrap()]).collect();
            assert_eq!((parse(&again).unwrap().to_args(), args.len()), (args.clone(), count));
        }
        assert_eq!(parse(&["--machines=A.Test.,, b,"]).unwrap().to_args()[0].1, "a.test,b");
    }

    #[test]
    fn bad_flags_are_named() {
        let cases = [
            ("--machines=a,b_c", "\"b_c\""),
            ("--node-memory=0", "above 0"),
            ("--node-milli-cpu=0", "--node-milli-cpu"),
            ("--node-sync-period=0s", "between"),
            ("--cloud-provider=cloud", "docker, dns, exec"),
            ("--cloud-config=file", "--cloud-provider"),
            ("--minion-regexp=a", "--cloud-provider"),
            ("--minion-regexp=(", "invalid value '('"),
        ];
        for (word, complaint) in cases {
            let error = parse(&[word]).unwrap_err();
            assert!(error.contains(complaint), "{error}");
        }
    }
}
