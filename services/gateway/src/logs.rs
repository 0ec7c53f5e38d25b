//! A pod's `log` route, relayed from the kubelet of its node.

use http::StatusCode;
use jiff::Timestamp;
use muster_control::Store;
use muster_objects::{ApiError, Cause};
use muster_proto::v1::ReadLogsRequest;
use muster_rpc::status::from_status;
use muster_rpc::{Credentials, Identity};

use crate::catalog::Part;
use crate::kubelets::Kubelet;
use crate::query::Query;
use crate::reply::{self, Response};
use crate::route::Address;

/// `store` has the gateway's own identity, since the right to read a log includes none to read the pod or its node.
pub async fn read(
    store: &Store,
    credentials: &Credentials,
    caller: &Identity,
    address: &Address,
    query: &Query<'_>,
) -> Result<Response, ApiError> {
    store.authorize(caller.clone(), "get", address.target(), Part::Log.name()).await?;
    let request = request(&address.namespace, &address.name, query, Timestamp::now())?;
    let Some(mut kubelet) = Kubelet::of(address.target(), store, credentials).await? else {
        return Ok(reply::text(StatusCode::NO_CONTENT, ""));
    };
    let mut pieces = kubelet.client.read_logs(request).await.map_err(|status| kubelet.failure(status))?.into_inner();
    // Awaited here, so that a refusal still gets a status of its own.
    let mut next = pieces.message().await.map_err(from_status)?;
    Ok(reply::streamed(reply::TEXT, async move |sink| {
        while let Some(piece) = next {
            sink.send(piece.data).await?;
            next = pieces.message().await.map_err(from_status)?;
        }
        Ok(())
    }))
}

fn request(namespace: &str, pod: &str, query: &Query, now: Timestamp) -> Result<ReadLogsRequest, ApiError> {
    let invalid = |cause| ApiError::invalid("PodLogOptions", pod, vec![cause]);
    let at_least = |name, least: i64| match query.number::<i64>(name)? {
        Some(number) if number < least => {
            Err(invalid(Cause::invalid(name, number, format_args!("must be at least {least}"))))
        }
        number => Ok(number),
    };
    if let Some(stream) = query.get("stream").filter(|stream| *stream != "All") {
        return Err(invalid(Cause::unsupported("stream", stream, &["All"])));
    }
    let since = match (at_least("sinceSeconds", 1)?, query.get("sinceTime")) {
        (None, None) => None,
        (Some(seconds), None) => Some(Timestamp::from_second((now.as_second() - seconds).max(0)).unwrap_or_default()),
        (None, Some(time)) => {
            Some(time.parse().map_err(|_| invalid(Cause::invalid("sinceTime", time, "must be an RFC 3339 time")))?)
        }
        (Some(_), Some(_)) => return Err(invalid(Cause::forbidden("sinceTime", "sinceSeconds is also set"))),
    };
    Ok(ReadLogsRequest {
        namespace: namespace.into(),
        pod: pod.into(),
        container: query.get("container").unwrap_or_default().into(),
        follow: query.flag("follow"),
        previous: query.flag("previous"),
        tail_lines: at_least("tailLines", 0)?.map(i64::unsigned_abs),
        since: since.map(|time: Timestamp| std::time::SystemTime::from(time.max(Timestamp::UNIX_EPOCH)).into()),
        timestamps: query.flag("timestamps"),
        limit_bytes: at_least("limitBytes", 1)?.map_or(0, i64::unsigned_abs),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn asked(query: &str) -> Result<ReadLogsRequest, ApiError> {
        request("shop", "web", &Query::parse(Some(query)), Timestamp::from_second(1000).unwrap())
    }

    #[test]
    fn every_option_reaches_the_kubelet() {
        let request = asked("container=c&follow=true&previous=true&tailLines=0&timestamps=true&limitBytes=9").unwrap();
        let expected = ReadLogsRequest {
            namespace: "shop".into(),
            pod: "web".into(),
            container: "c".into(),
            follow: true,
            previous: true,
            tail_lines: Some(0),
            since: None,
            timestamps: true,
            limit_bytes: 9,
        };
        assert_eq!(request, expected);
    }

    #[test]
    fn both_ways_to_say_since_give_a_time() {
        let since = |query: &str| asked(query).unwrap().since.unwrap().seconds;
        assert_eq!(since("sinceSeconds=100"), 900);
        assert_eq!(since(&format!("sinceSeconds={}", i64::MAX)), 0);
        assert_eq!(since("sinceTime=1970-01-01T00:01:00Z"), 60);
    }

    #[test]
    fn bad_options_are_refused_by_name() {
        for query in [
            "tailLines=-1",
            "limitBytes=0",
            "sinceSeconds=0",
            "sinceTime=x",
            "sinceTime=x&sinceSeconds=1",
            "stream=Stderr",
        ] {
            assert!(query.starts_with(&asked(query).unwrap_err().causes[0].field), "{query}");
        }
    }
}
