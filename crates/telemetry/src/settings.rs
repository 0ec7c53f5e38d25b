//! Which exports the environment asks for. The SDK reads the remaining `OTEL_*` variables itself.

use anyhow::{Context, Result, bail, ensure};

pub const PROMETHEUS_PORT_VARIABLE: &str = "OTEL_EXPORTER_PROMETHEUS_PORT";
const DEFAULT_PROMETHEUS_PORT: u16 = 9464;

#[derive(Debug, Default, PartialEq)]
pub struct Settings {
    pub exports_traces: bool,
    pub exports_metrics: bool,
    /// Where to serve metrics without TLS.
    pub prometheus: Option<(String, u16)>,
    pub names_service: bool,
}

/// The port on which the environment asks for metrics to be served, if it does.
pub fn prometheus_port() -> Option<u16> {
    Settings::from_environment().ok()?.prometheus.map(|(_, port)| port)
}

impl Settings {
    pub fn from_environment() -> Result<Self> {
        Self::read(|name| std::env::var(name).ok())
    }

    pub fn needs_thread(&self) -> bool {
        self.exports_traces || self.exports_metrics || self.prometheus.is_some()
    }

    fn read(environment: impl Fn(&str) -> Option<String>) -> Result<Self> {
        // An empty variable counts as unset, which is what compose passes on for one that is.
        let variable = |name: &str| environment(name).filter(|value| !value.trim().is_empty());
        if variable("OTEL_SDK_DISABLED").is_some_and(|value| value.eq_ignore_ascii_case("true")) {
            return Ok(Self::default());
        }
        let exporters = |signal: &str, known: &[&str]| {
            let endpoint_variables =
                [format!("OTEL_EXPORTER_OTLP_{signal}_ENDPOINT"), "OTEL_EXPORTER_OTLP_ENDPOINT".into()];
            let endpoint = endpoint_variables.into_iter().find_map(|name| Some((variable(&name)?, name)));
            let name = format!("OTEL_{signal}_EXPORTER");
            let listed = variable(&name).unwrap_or_else(|| if endpoint.is_some() { "otlp" } else { "none" }.into());
            let listed: Vec<_> = listed.split(',').map(|exporter| exporter.trim().to_owned()).collect();
            if let Some(unknown) = listed.iter().find(|exporter| !known.contains(&exporter.as_str())) {
                bail!("{name} names {unknown:?}, which is none of {}", known.join(", "));
            }
            if let Some((url, name)) = endpoint.filter(|_| listed.contains(&"otlp".into())) {
                ensure!(url.starts_with("http://"), "{name} must start with http://, since exports do not use TLS");
            }
            Ok(listed)
        };
        let (traces, metrics) =
            (exporters("TRACES", &["otlp", "none"])?, exporters("METRICS", &["otlp", "prometheus", "none"])?);
        let port = variable(PROMETHEUS_PORT_VARIABLE).map(|port| port.parse()).transpose();
        let port = port.with_context(|| format!("{PROMETHEUS_PORT_VARIABLE} is not a port"))?;
        let host = variable("OTEL_EXPORTER_PROMETHEUS_HOST").unwrap_or_else(|| "127.0.0.1".into());
        Ok(Self {
            exports_traces: traces.contains(&"otlp".into()),
            exports_metrics: metrics.contains(&"otlp".into()),
            prometheus: metrics.contains(&"prometheus".into()).then(|| (host, port.unwrap_or(DEFAULT_PROMETHEUS_PORT))),
            names_service: variable("OTEL_SERVICE_NAME").is_some(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(variables: &str) -> Result<Settings> {
        let pairs = || variables.split(' ').filter_map(|pair| pair.split_once('='));
        Settings::read(|name| {
            pairs().find(|(each, _)| format!("OTEL_{each}") == name).map(|(_, value)| value.to_owned())
        })
    }

    #[test]
    fn nothing_is_exported_unless_asked_for() {
        for variables in
            ["", "EXPORTER_OTLP_ENDPOINT= TRACES_EXPORTER=", "EXPORTER_OTLP_ENDPOINT=http://a SDK_DISABLED=TRUE"]
        {
            assert!(!read(variables).unwrap().needs_thread(), "{variables}");
        }
    }

    #[test]
    fn each_signal_follows_its_own_variables() {
        let signals = |variables| {
            read(variables).map(|read| (read.exports_traces, read.exports_metrics, read.prometheus)).unwrap()
        };
        assert_eq!(signals("EXPORTER_OTLP_ENDPOINT=http://a"), (true, true, None));
        assert_eq!(signals("EXPORTER_OTLP_TRACES_ENDPOINT=http://a/v1/traces"), (true, false, None));
        let scraped = Some(("127.0.0.1".into(), 9464));
        assert_eq!(signals("EXPORTER_OTLP_ENDPOINT=http://a METRICS_EXPORTER=prometheus"), (true, false, scraped));
    }

    #[test]
    fn a_wrong_variable_is_named() {
        for variables in ["TRACES_EXPORTER=zipkin", "EXPORTER_OTLP_ENDPOINT=https://a", "EXPORTER_PROMETHEUS_PORT=many"]
        {
            let name = variables.split('=').next().unwrap();
            assert!(read(variables).unwrap_err().to_string().starts_with(&format!("OTEL_{name} ")), "{variables}");
        }
    }
}
