//! Carries out one check, or one hook, of one container.

mod hook;
mod http;

use anyhow::{Context, Result, ensure};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;

pub use self::hook::run_hook;
pub use self::http::provider;
use crate::pauses::noticing_pauses;
use crate::pod::probe::{Action, Check, Place};
use crate::runtime::{Executed, Runtime, Uid};

pub enum Finding {
    Passed,
    Failed(String),
    /// The check could not be made.
    Unknown(String),
}

/// A failure that the node itself may have caused says nothing about the container.
pub async fn carry_out(check: &Check, runtime: &dyn Runtime, uid: &Uid, run: &str) -> Finding {
    match noticing_pauses(check.timeout, ask(check, runtime, uid, run)).await {
        (Finding::Failed(_), Some(_)) => Finding::Unknown("the kubelet stood still during the check".into()),
        (failed @ Finding::Failed(_), None) if matches!(check.action, Ok(Action::Exec(_))) => {
            runtime.problem().map_or(failed, Finding::Unknown)
        }
        (finding, _) => finding,
    }
}

async fn ask(check: &Check, runtime: &dyn Runtime, uid: &Uid, run: &str) -> Finding {
    let seconds = check.timeout.as_secs();
    let (place, answer) = match &check.action {
        Err(why) => return Finding::Unknown(why.clone()),
        Ok(Action::Exec(command)) => {
            return match runtime.execute(uid, run, command, check.timeout).await {
                Ok(Some(Executed { code: 0, .. })) => Finding::Passed,
                Ok(Some(Executed { output, .. })) => Finding::Failed(output.trim_end().into()),
                Ok(None) => Finding::Failed(format!("command timed out after {seconds}s")),
                Err(error) => Finding::Unknown(format!("{error:#}")),
            };
        }
        Ok(Action::Tcp(place)) => (place, timeout(check.timeout, async { dial(place).await.map(drop) }).await),
        Ok(Action::Http { place, is_tls, path, headers }) => {
            (place, timeout(check.timeout, http::get(place, *is_tls, path, headers)).await)
        }
        Ok(Action::Grpc { place, service }) => (place, timeout(check.timeout, ask_health(place, service)).await),
    };
    match answer {
        Ok(Ok(())) => Finding::Passed,
        Ok(Err(error)) => Finding::Failed(format!("{error:#}")),
        Err(_) => Finding::Failed(format!("{place} did not answer within {seconds}s")),
    }
}

async fn dial(place: &Place) -> Result<TcpStream> {
    TcpStream::connect((place.host.as_str(), place.port)).await.with_context(|| format!("dial tcp {place}"))
}

async fn ask_health(place: &Place, service: &str) -> Result<()> {
    let endpoint = tonic::transport::Endpoint::from_shared(format!("http://{place}"))?;
    let answer = HealthClient::new(endpoint.connect_lazy()).check(HealthCheckRequest { service: service.into() }).await;
    let answer = answer.map_err(|status| {
        anyhow::anyhow!(
            "health rpc to {place} failed with {:?}: {}",
            status.code(),
            muster_rpc::status::root_cause(&status)
        )
    });
    let status = answer?.into_inner().status();
    ensure!(status == ServingStatus::Serving, "service unhealthy (responded with {:?})", status.as_str_name());
    Ok(())
}

#[cfg(test)]
mod tests {
    use tokio::net::TcpListener;
    use tonic::transport::server::TcpIncoming;

    use super::*;

    #[tokio::test]
    async fn a_grpc_probe_passes_only_for_a_service_that_is_serving() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let place = Place { host: "127.0.0.1".into(), port: listener.local_addr().unwrap().port() };
        let (reporter, health) = tonic_health::server::health_reporter();
        reporter.set_service_status("sick", tonic_health::ServingStatus::NotServing).await;
        tokio::spawn(tonic::transport::Server::builder().serve_with_incoming(health, TcpIncoming::from(listener)));
        ask_health(&place, "").await.unwrap();
        assert!(ask_health(&place, "sick").await.unwrap_err().to_string().contains("NOT_SERVING"));
        assert!(ask_health(&place, "absent").await.unwrap_err().to_string().contains("NotFound"));
    }
}
