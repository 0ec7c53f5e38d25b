//! What a container's probes ask for, when they are due, and what their results add up to.

use std::fmt;
use std::time::Duration;

use k8s_openapi::api::core::v1::{Container, HTTPGetAction, Pod, Probe};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

use super::spec::{PodExt, container_statuses};
use super::{environment, hook};

/// A container that has yet to pass is asked again this soon, and then twice as late each time, until its first period
/// is over. Only a pass counts, so it is ready sooner and never restarted sooner.
const FIRST_EARLY_PAUSE: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Startup,
    Readiness,
    Liveness,
}

impl Kind {
    pub fn of(self, container: &Container) -> Option<&Probe> {
        match self {
            Self::Startup => container.startup_probe.as_ref(),
            Self::Readiness => container.readiness_probe.as_ref(),
            Self::Liveness => container.liveness_probe.as_ref(),
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Startup => "startup",
            Self::Readiness => "readiness",
            Self::Liveness => "liveness",
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PostStart {
    UnderWay,
    Failed,
    /// Or there is no such hook.
    Done,
}

/// What the `postStart` hook and the probes of one run have found.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Verdict {
    pub post_start: PostStart,
    pub started: bool,
    pub ready: bool,
    /// The probe for which the run must be stopped.
    pub failed: Option<Kind>,
}

impl Verdict {
    /// That of a run which is not probed.
    pub const PASSED: Self = Self { post_start: PostStart::Done, started: true, ready: true, failed: None };

    /// Before any check. What an earlier kubelet stored of the same run stands, so that a restart drops no readiness.
    pub fn initial(pod: &Pod, container: &Container, run: &str) -> Self {
        let stored = container_statuses(pod.stored_status()).find(|status| status.container_id.as_deref() == Some(run));
        let has_run = stored.and_then(|status| status.state.as_ref()).is_some_and(|state| state.running.is_some());
        Self {
            post_start: if has_run || hook::post_start(container).is_none() {
                PostStart::Done
            } else {
                PostStart::UnderWay
            },
            started: container.startup_probe.is_none() || stored.is_some_and(|status| status.started == Some(true)),
            ready: container.readiness_probe.is_none() || stored.is_some_and(|status| status.ready),
            failed: None,
        }
    }

    pub fn has_started(self) -> bool {
        self.post_start == PostStart::Done && self.started
    }
}

/// One probe, with its defaults filled in and its port looked up.
#[derive(Debug)]
pub struct Check {
    pub kind: Kind,
    /// Or why it cannot be carried out.
    pub action: Result<Action, String>,
    pub delay: Duration,
    pub period: Duration,
    pub timeout: Duration,
    successes: u32,
    failures: u32,
}

#[derive(Debug, PartialEq)]
pub enum Action {
    Exec(Vec<String>),
    Tcp(Place),
    Http { place: Place, is_tls: bool, path: String, headers: Vec<(String, String)> },
    Grpc { place: Place, service: String },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Place {
    pub host: String,
    pub port: u16,
}

impl fmt::Display for Place {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(out, "[{host}]:{port}") } else { write!(out, "{host}:{port}") }
    }
}

impl Check {
    /// `address` is the pod's.
    pub fn of(kind: Kind, container: &Container, address: Option<&str>) -> Option<Self> {
        let probe = kind.of(container)?;
        let or = |field: Option<i32>, default| field.filter(|number| *number > 0).map_or(default, i32::unsigned_abs);
        let seconds = |field, default| Duration::from_secs(or(field, default).into());
        Some(Self {
            kind,
            action: action(probe, container, address),
            delay: seconds(probe.initial_delay_seconds, 0),
            period: seconds(probe.period_seconds, 10),
            timeout: seconds(probe.timeout_seconds, 1),
            successes: or(probe.success_threshold, 1),
            failures: or(probe.failure_threshold, 3),
        })
    }

    /// The pauses between the tries that come before the first one that counts, which is `within` from now.
    pub fn early_pauses(&self, within: Duration) -> impl Iterator<Item = Duration> + use<> {
        let is_hastened = self.kind != Kind::Liveness && self.successes == 1;
        let pauses = std::iter::successors(Some(FIRST_EARLY_PAUSE), |pause| pause.checked_mul(2));
        pauses.take_while(move |pause| is_hastened && *pause < within / 2)
    }
}

fn action(probe: &Probe, container: &Container, address: Option<&str>) -> Result<Action, String> {
    let place = |host, port: &IntOrString| place(host, port, container, address);
    if let Some(exec) = &probe.exec {
        environment::expand_literals(exec.command.as_deref().unwrap_or_default(), container).map(Action::Exec)
    } else if let Some(get) = &probe.http_get {
        http_action(get, container, address)
    } else if let Some(socket) = &probe.tcp_socket {
        place(&socket.host, &socket.port).map(Action::Tcp)
    } else {
        let grpc = probe.grpc.as_ref().ok_or("the probe has no handler")?;
        Ok(Action::Grpc {
            place: place(&None, &IntOrString::Int(grpc.port))?,
            service: grpc.service.clone().unwrap_or_default(),
        })
    }
}

pub fn http_action(get: &HTTPGetAction, container: &Container, address: Option<&str>) -> Result<Action, String> {
    let path = get.path.as_deref().unwrap_or_default();
    Ok(Action::Http {
        place: place(&get.host, &get.port, container, address)?,
        is_tls: get.scheme.as_deref() == Some("HTTPS"),
        path: format!("/{}", path.strip_prefix('/').unwrap_or(path)),
        headers: get.http_headers.iter().flatten().map(|each| (each.name.clone(), each.value.clone())).collect(),
    })
}

fn place(
    host: &Option<String>,
    port: &IntOrString,
    container: &Container,
    address: Option<&str>,
) -> Result<Place, String> {
    let host = host.as_deref().filter(|host| !host.is_empty()).or(address).ok_or("the pod has no address")?;
    Ok(Place { host: host.into(), port: port_number(port, container)? })
}

fn port_number(port: &IntOrString, container: &Container) -> Result<u16, String> {
    let number = match port {
        IntOrString::Int(number) => *number,
        IntOrString::String(name) => {
            let named = container.ports.iter().flatten().find(|port| port.name.as_ref() == Some(name));
            let number = named.map(|port| port.container_port).or(name.parse().ok());
            number.ok_or_else(|| format!("the container has no port named {name:?}"))?
        }
    };
    u16::try_from(number).ok().filter(|port| *port > 0).ok_or_else(|| format!("invalid port number: {number}"))
}

/// The latest results of one probe that are all alike.
#[derive(Default)]
pub struct Streak {
    passed: bool,
    length: u32,
}

impl Streak {
    /// Counts a result, and gives it back once it has reached its threshold.
    pub fn add(&mut self, passed: bool, check: &Check) -> Option<bool> {
        *self = Self { passed, length: if passed == self.passed { self.length.saturating_add(1) } else { 1 } };
        (self.length >= if passed { check.successes } else { check.failures }).then_some(passed)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn check(kind: Kind, probe: Value, address: Option<&str>) -> Check {
        let container = json!({
            "name": "c", "ports": [{"name": "web", "containerPort": 8080}], "env": [{"name": "A", "value": "a"}],
            "readinessProbe": probe, "livenessProbe": probe,
        });
        Check::of(kind, &serde_json::from_value(container).unwrap(), address).unwrap()
    }

    #[test]
    fn a_probe_leads_to_the_pods_own_address_unless_it_names_a_host() {
        let action = |socket: Value, address| check(Kind::Readiness, json!({"tcpSocket": socket}), address).action;
        let place = |host: &str, port| Ok(Action::Tcp(Place { host: host.into(), port }));
        assert_eq!(action(json!({"port": "web", "host": ""}), Some("10.0.0.2")), place("10.0.0.2", 8080));
        assert_eq!(action(json!({"port": 1, "host": "db"}), Some("10.0.0.2")), place("db", 1));
        assert!(action(json!({"port": 1}), None).unwrap_err().contains("no address"));
        assert!(action(json!({"port": "other"}), Some("10.0.0.2")).unwrap_err().contains("\"other\""));
        assert!(action(json!({"port": 70_000}), Some("10.0.0.2")).unwrap_err().contains("70000"));
    }

    #[test]
    fn a_command_may_refer_to_literal_variables() {
        let found = check(Kind::Liveness, json!({"exec": {"command": ["echo", "$(A) $(B)"]}}), None);
        assert_eq!(found.action, Ok(Action::Exec(vec!["echo".into(), "a $(B)".into()])));
    }

    #[test]
    fn only_results_in_a_row_reach_a_threshold() {
        let (check, mut streak) = (check(Kind::Readiness, json!({"successThreshold": 2}), None), Streak::default());
        let results = [false, false, true, false, false, false, true, true];
        let expected = [None, None, None, None, None, Some(false), None, Some(true)];
        assert_eq!(results.map(|passed| streak.add(passed, &check)), expected);
    }

    #[test]
    fn early_tries_end_within_the_period_and_never_stand_for_a_threshold() {
        let period = Duration::from_secs(10);
        let total = |kind, probe| check(kind, probe, None).early_pauses(period).sum::<Duration>();
        assert!((period / 2..period).contains(&total(Kind::Readiness, json!({}))));
        assert_eq!(total(Kind::Readiness, json!({"successThreshold": 2})), Duration::ZERO);
        assert_eq!(total(Kind::Liveness, json!({})), Duration::ZERO);
    }
}
