//! Machines from a command that prints them as JSON.

use std::collections::BTreeMap;
use std::num::NonZeroU16;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use muster_objects::Quantity;
use rustix::process::{Pid, Signal, kill_process_group};
use serde::Deserialize;
use serde_json::Value;
use tokio::io::AsyncReadExt;
use tokio::process::{Child, ChildStderr, Command};
use tokio::time::timeout;

use super::{MAX_COMPLAINT_BYTES, MAX_LIST_BYTES, Provider};
use crate::sources::machine::{Address, Machine};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
/// For the rest of a failed command's errors. Something that it started may keep the pipe open.
const LAST_WORDS: Duration = Duration::from_secs(1);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    command: Vec<String>,
    timeout: Option<String>,
}

pub struct Exec {
    program: PathBuf,
    arguments: Vec<String>,
    folder: PathBuf,
    timeout: Duration,
}

impl Exec {
    pub fn new(settings: Settings, folder: &Path) -> Result<Self> {
        let (program, arguments) = settings.command.split_first().context("command must name a program")?;
        let timeout = settings.timeout.as_deref().map_or(Ok(DEFAULT_TIMEOUT), humantime::parse_duration);
        let timeout = timeout.ok().filter(|time| !time.is_zero() && time.as_secs() <= 3600);
        let timeout = timeout.context("timeout must be a duration of up to 1h, such as 30s")?;
        Ok(Self { program: find(program, folder)?, arguments: arguments.into(), folder: folder.into(), timeout })
    }

    async fn output(&self) -> Result<Vec<u8>> {
        let mut command = Command::new(&self.program);
        command.args(&self.arguments).current_dir(&self.folder).process_group(0);
        let mut group = Group(command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?);
        let (stdout, mut stderr) = group.0.stdout.take().zip(group.0.stderr.take()).context("it has no pipes")?;
        let (mut output, mut errors) = (Vec::new(), Vec::new());
        let ended = async {
            stdout.take(MAX_LIST_BYTES as u64 + 1).read_to_end(&mut output).await?;
            ensure!(output.len() <= MAX_LIST_BYTES, "it printed more than {MAX_LIST_BYTES} bytes");
            Ok(group.0.wait().await?)
        };
        let listen = async {
            keep_end(&mut stderr, &mut errors).await;
            std::future::pending().await
        };
        let status = tokio::select! {
            status = ended => status?,
            never = listen => never,
        };
        if !status.success() {
            let _ = timeout(LAST_WORDS, keep_end(&mut stderr, &mut errors)).await;
            bail!("{status}: {}", String::from_utf8_lossy(&errors).trim());
        }
        Ok(output)
    }
}

#[tonic::async_trait]
impl Provider for Exec {
    async fn list(&self) -> Result<Vec<Machine>> {
        let late = || anyhow!("it did not end within {}", humantime::format_duration(self.timeout));
        let output = timeout(self.timeout, self.output()).await.unwrap_or_else(|_| Err(late()));
        output.and_then(|output| parse(&output)).with_context(|| self.program.display().to_string())
    }
}

/// Dropping it ends a command that has not been waited for, with all that it started.
struct Group(Child);

impl Drop for Group {
    fn drop(&mut self) {
        if let Some(leader) = self.0.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)) {
            // It fails only if they have all ended.
            let _ = kill_process_group(leader, Signal::KILL);
        }
    }
}

/// Reads all of it, so that the command never blocks on it. Programs give the cause of a failure last.
async fn keep_end(stderr: &mut ChildStderr, kept: &mut Vec<u8>) {
    kept.reserve(8 * MAX_COMPLAINT_BYTES);
    while stderr.read_buf(kept).await.is_ok_and(|count| count > 0) {
        kept.drain(..kept.len().saturating_sub(MAX_COMPLAINT_BYTES));
    }
}

fn find(program: &str, folder: &Path) -> Result<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let places = if program.contains('/') { vec![PathBuf::new()] } else { std::env::split_paths(&path).collect() };
    let runs = |file: &PathBuf| file.metadata().is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0);
    let found = places.iter().map(|place| folder.join(place).join(program)).find(runs);
    found.with_context(|| format!("command: found no executable file {program:?}"))
}

/// A query of a cloud's CLI gives null for whatever a machine lacks.
#[derive(Deserialize)]
struct Printed {
    name: Option<String>,
    id: Option<Value>,
    addresses: Option<Vec<Option<PrintedAddress>>>,
    port: Option<NonZeroU16>,
    capacity: Option<BTreeMap<String, Value>>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "an address must be text, or have a type and an address")]
enum PrintedAddress {
    Internal(String),
    Typed { r#type: String, address: Option<String> },
}

fn parse(output: &[u8]) -> Result<Vec<Machine>> {
    let printed: Vec<Printed> = serde_json::from_slice(output).context("it must print a JSON list of machines")?;
    // With a misspelt field, every machine would seem to be gone.
    ensure!(printed.is_empty() || printed.iter().any(|each| each.name.is_some()), "none of its machines has a name");
    printed.into_iter().map(machine).collect()
}

fn machine(printed: Printed) -> Result<Machine> {
    let mut machine = Machine::at(&printed.name.unwrap_or_default());
    let addresses = printed.addresses.into_iter().flatten().flatten().filter_map(|address| match address {
        PrintedAddress::Internal(address) => Some(Address { r#type: "InternalIP".into(), address }),
        PrintedAddress::Typed { r#type, address } => Some(Address { r#type, address: address? }),
    });
    let addresses: Vec<_> = addresses.collect();
    if addresses.iter().any(|address| address.r#type.ends_with("IP")) {
        (machine.addresses, machine.host) = (Vec::new(), None);
    }
    machine.addresses.extend(addresses);
    machine.id = printed.id.as_ref().map(text).filter(|id| !id.is_empty());
    machine.kubelet_port = printed.port.map(NonZeroU16::get);
    for (resource, amount) in printed.capacity.into_iter().flatten().filter(|(_, amount)| !amount.is_null()) {
        let amount = text(&amount).parse::<Quantity>();
        let amount = amount.with_context(|| format!("the {resource:.100} of {:.100}", machine.name))?;
        machine.capacity.insert(resource, amount);
    }
    Ok(machine)
}

/// Clouds print IDs and amounts as numbers too.
fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::super::tests::{list, provider};
    use super::*;

    fn script(text: &str) -> String {
        json!({"command": ["sh", "-c", text], "timeout": "10m"}).to_string()
    }

    #[tokio::test]
    async fn arguments_stay_text_and_every_field_is_read() {
        let printed = json!([
            {"name": "a", "id": "$(id) *;", "addresses": ["192.0.2.1", null, {"type": "ExternalIP", "address": "192.0.2.2"}],
             "port": 7, "capacity": {"cpu": 2, "memory": "1Gi", "pods": null}, "zone": "other fields are ignored"},
            {"name": "b", "id": 12, "addresses": null},
        ]);
        let machines =
            list("exec", &json!({"command": ["printf", "%s", printed.to_string()]}).to_string()).await.unwrap();
        let [a, b] = &machines[..] else { panic!("{machines:?}") };
        assert_eq!(
            (a.id.as_deref(), a.kubelet_port, a.addresses.len(), &a.host),
            (Some("$(id) *;"), Some(7), 2, &None)
        );
        assert_eq!(Vec::from_iter(a.capacity.values().map(Quantity::to_string)), ["2", "1Gi"]);
        assert_eq!(b, &Machine { id: Some("12".into()), ..Machine::at("b") });
    }

    #[tokio::test]
    async fn no_failure_reads_as_a_list() {
        let cases = [
            ("echo []; head -c 200000 /dev/zero >&2; echo denied >&2; exit 3", "denied"),
            ("true", "JSON list"),
            ("echo '[{\"name\": \"a\"}'", "JSON list"),
            ("echo '[{\"Name\": \"a\"}]'", "has a name"),
            ("echo '[{\"name\": \"a\", \"capacity\": {\"cpu\": \"many\"}}]'", "the cpu of a"),
            ("yes", "more than"),
        ];
        for (text, complaint) in cases {
            let error = list("exec", &script(text)).await.unwrap_err();
            assert!(error.contains(complaint) && error.len() < 2 * MAX_COMPLAINT_BYTES, "{text}: {error}");
        }
        let error = list("exec", "{command: [sleep, '600'], timeout: 10ms}").await.unwrap_err();
        assert!(error.contains("did not end within 10ms"), "{error}");
    }

    #[tokio::test]
    async fn an_abandoned_command_ends_with_all_that_it_started() {
        let (exec, folder) = provider("exec", &script("sleep 600 & echo $! >pid; wait")).unwrap();
        let until = async |test: &dyn Fn() -> bool| {
            while !test() {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        };
        let pid = || std::fs::read_to_string(folder.path().join("pid")).unwrap_or_default();
        let has_started = || pid().ends_with('\n');
        tokio::select! {
            ended = exec.list() => panic!("{ended:?}"),
            () = until(&has_started) => {}
        }
        let stat = format!("/proc/{}/stat", pid().trim());
        let has_ended = || std::fs::read_to_string(&stat).ok().is_none_or(|stat| stat.contains(") Z"));
        timeout(Duration::from_secs(90), until(&has_ended)).await.unwrap();
    }
}
