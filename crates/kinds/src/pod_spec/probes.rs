//! Validation of a container's probes and hooks.

use k8s_openapi::api::core::v1::{Container, ExecAction, HTTPGetAction, LifecycleHandler, Probe, TCPSocketAction};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

use super::chosen;
use super::network::{PORTS, check_port_name};
use crate::field::{Field, list_of};

pub fn check(container: &Container, grace_seconds: i64, at: &Field) {
    for (name, probe, can_kill) in [
        ("livenessProbe", &container.liveness_probe, true),
        ("readinessProbe", &container.readiness_probe, false),
        ("startupProbe", &container.startup_probe, true),
    ] {
        if let Some(probe) = probe {
            check_probe(probe, can_kill, &at.child(name));
        }
    }
    let Some(hooks) = &container.lifecycle else { return };
    for (name, hook) in [("lifecycle.postStart", &hooks.post_start), ("lifecycle.preStop", &hooks.pre_stop)] {
        if let Some(hook) = hook {
            check_hook(hook, grace_seconds, &at.child(name));
        }
    }
}

fn check_probe(probe: &Probe, can_kill: bool, at: &Field) {
    check_action(&probe.exec, &probe.http_get, &probe.tcp_socket, ("grpc", probe.grpc.is_some()), at);
    at.child("grpc.port").within(probe.grpc.as_ref().map(|grpc| grpc.port), PORTS);
    at.child("initialDelaySeconds").not_negative(probe.initial_delay_seconds);
    at.child("timeoutSeconds").not_negative(probe.timeout_seconds);
    at.child("periodSeconds").not_negative(probe.period_seconds);
    at.child("successThreshold").not_negative(probe.success_threshold);
    at.child("failureThreshold").not_negative(probe.failure_threshold);
    if can_kill && probe.success_threshold != Some(1) {
        at.child("successThreshold").invalid(probe.success_threshold, "must be 1");
    }
    if let Some(seconds) = probe.termination_grace_period_seconds.filter(|seconds| *seconds <= 0 || !can_kill) {
        let why = if can_kill { "must be greater than 0" } else { "a readiness probe stops no container" };
        at.child("terminationGracePeriodSeconds").invalid(seconds, why);
    }
}

fn check_hook(hook: &LifecycleHandler, grace_seconds: i64, at: &Field) {
    check_action(&hook.exec, &hook.http_get, &hook.tcp_socket, ("sleep", hook.sleep.is_some()), at);
    if let Some(sleep) = hook.sleep.as_ref().filter(|sleep| !(0..=grace_seconds).contains(&sleep.seconds)) {
        at.child("sleep").invalid(sleep.seconds, format_args!("must be from 0 to the grace period, {grace_seconds}"));
    }
}

/// Probes and hooks share three kinds of action, and each has a fourth of its own.
fn check_action(
    exec: &Option<ExecAction>,
    http: &Option<HTTPGetAction>,
    tcp: &Option<TCPSocketAction>,
    fourth: (&'static str, bool),
    at: &Field,
) {
    let mut kinds =
        chosen([("exec", exec.is_some()), ("httpGet", http.is_some()), ("tcpSocket", tcp.is_some()), fourth]);
    if kinds.next().is_none() {
        at.required(&format!("give one of exec, httpGet, tcpSocket and {}", fourth.0));
    }
    kinds.for_each(|surplus| at.child(surplus).forbidden("only one kind of action can be given"));
    if exec.as_ref().is_some_and(|exec| list_of(&exec.command).is_empty()) {
        at.child("exec.command").required("");
    }
    if let Some(http) = http {
        check_http(http, &at.child("httpGet"));
    }
    if let Some(tcp) = tcp {
        check_port(&tcp.port, &at.child("tcpSocket.port"));
    }
}

fn check_http(http: &HTTPGetAction, at: &Field) {
    check_port(&http.port, &at.child("port"));
    at.child("scheme").one_of_if_set(&http.scheme, &["HTTP", "HTTPS"]);
    for name in list_of(&http.http_headers).iter().map(|header| &header.name) {
        if name.is_empty() || !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-') {
            at.child("httpHeaders").invalid(name, "a header's name must consist of letters, digits or '-'");
        }
    }
}

fn check_port(port: &IntOrString, at: &Field) {
    match port {
        IntOrString::Int(number) => at.within(Some(*number), PORTS),
        IntOrString::String(name) => at.spelled(name, check_port_name),
    }
}
