//! The etcd back end. It needs only etcd's key-value API, version 3.4 or later.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use bytes::Bytes;
use http::Uri;
use muster_foreign_proto::etcd::etcdserverpb::compare::{CompareResult, CompareTarget, TargetUnion};
use muster_foreign_proto::etcd::etcdserverpb::kv_client::KvClient;
use muster_foreign_proto::etcd::etcdserverpb::request_op::Request;
use muster_foreign_proto::etcd::etcdserverpb::{
    CompactionRequest, Compare, DeleteRangeRequest, PutRequest, RangeRequest, RequestOp, TxnRequest,
};
use muster_rpc::client::{plain_channel, tls_channel};
use muster_rpc::credentials::foreign_client_config;
use muster_rpc::status::root_cause;
use tokio::time::{Instant, sleep, timeout};
use tonic::transport::Channel;
use tonic::{Code, Response, Status};

use super::{Backend, Entry, Head};

const HEAD_KEY: &str = "/muster/head";
const OBJECTS_PREFIX: &str = "/muster/objects/";
/// The first key after every key with that prefix.
const OBJECTS_END: &str = "/muster/objects0";
const DEFAULT_PORT: u16 = 2379;

/// Three of etcd's election time-outs. A member that takes longer is left for the next one.
const CALL_TIMEOUT: Duration = Duration::from_secs(3);
/// etcd is often started at the same moment as the store.
const START_PATIENCE: Duration = Duration::from_secs(10);
const START_RETRY: Duration = Duration::from_millis(25);
/// A page of large objects that exceeds the bytes is asked for again with fewer keys.
const PAGE_KEYS: i64 = 1024;
const MAX_PAGE_BYTES: usize = 16 * 1024 * 1024;
/// etcd keeps all history until told otherwise. Counting writes, not time, leaves an idle cluster's disk alone.
pub(super) const COMPACT_AFTER_BYTES: usize = 16 * 1024 * 1024;
/// Roughly what a revision of one key costs etcd beside its value.
const REVISION_BYTES: usize = 256;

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

struct Member {
    url: Uri,
    client: KvClient<Channel>,
}

impl Member {
    fn new(url: &Uri, flags: &EtcdFlags) -> Result<Self> {
        let host = url.host().with_context(|| format!("{url} has no host"))?;
        let address = format!("{host}:{}", url.port_u16().unwrap_or(DEFAULT_PORT));
        let channel = match (url.scheme_str(), &flags.etcd_cafile) {
            (Some("https"), Some(ca)) => {
                let own = flags.etcd_certfile.as_deref().zip(flags.etcd_keyfile.as_deref());
                tls_channel(foreign_client_config(ca, own)?, host.trim_matches(['[', ']']), &[address])?
            }
            (Some("https"), None) => bail!("{url} needs --etcd-cafile"),
            (_, Some(_)) => bail!("--etcd-cafile is set, but {url} does not use https"),
            (_, None) => plain_channel(&address)?,
        };
        Ok(Self { url: url.clone(), client: KvClient::new(channel).max_decoding_message_size(MAX_PAGE_BYTES) })
    }
}

pub struct Etcd {
    /// The one in use comes first. Never empty.
    members: Vec<Member>,
    /// The revision that the next compaction goes up to, so that recent history stays.
    compact_to: i64,
    bytes_since_compaction: usize,
}

impl Etcd {
    /// Waits until a member answers.
    pub async fn connect(flags: &EtcdFlags) -> Result<Self> {
        let members: Vec<_> = flags.etcd.iter().map(|url| Member::new(url, flags)).collect::<Result<_>>()?;
        anyhow::ensure!(!members.is_empty(), "--etcd names no URL");
        let mut etcd = Self { members, compact_to: 0, bytes_since_compaction: 0 };
        let give_up = Instant::now() + START_PATIENCE;
        loop {
            match etcd.read(RangeRequest { key: HEAD_KEY.into(), ..RangeRequest::default() }).await {
                Ok(_) => return Ok(etcd),
                Err(status) if Instant::now() >= give_up => {
                    bail!("cannot reach {} within {START_PATIENCE:?}: {}", etcd.describe(), status.message())
                }
                Err(_) => sleep(START_RETRY).await,
            }
        }
    }

    /// Makes one call to the member in use, and moves on to the next member if it fails.
    async fn call<T>(
        &mut self,
        call: impl AsyncFnOnce(KvClient<Channel>) -> Result<Response<T>, Status>,
    ) -> Result<T, Status> {
        let answer = timeout(CALL_TIMEOUT, call(self.members[0].client.clone())).await;
        let late = |_| Err(Status::deadline_exceeded(format!("no answer within {CALL_TIMEOUT:?}")));
        answer.unwrap_or_else(late).map(Response::into_inner).map_err(|status| {
            self.members.rotate_left(1);
            Status::new(status.code(), root_cause(&status))
        })
    }

    /// Reads are safe to repeat, so each member gets a try.
    async fn read(&mut self, request: RangeRequest) -> Result<Vec<(Bytes, Bytes)>, Status> {
        let mut tries_left = self.members.len();
        loop {
            tries_left -= 1;
            match self.call(async |mut client| client.range(request.clone()).await).await {
                Ok(found) => return Ok(found.kvs.into_iter().map(|pair| (pair.key, pair.value)).collect()),
                Err(status) if tries_left == 0 || status.code() == Code::OutOfRange => return Err(status),
                Err(_) => {}
            }
        }
    }

    fn compact_if_due(&mut self, written: usize, revision: i64) {
        self.bytes_since_compaction += written;
        if self.compact_to == 0 {
            self.compact_to = revision;
        }
        if self.bytes_since_compaction < COMPACT_AFTER_BYTES {
            return;
        }
        self.bytes_since_compaction = 0;
        let request =
            CompactionRequest { revision: std::mem::replace(&mut self.compact_to, revision), physical: false };
        let mut client = self.members[0].client.clone();
        tokio::spawn(async move {
            // OutOfRange: someone else has compacted further. After any other failure the next round covers this one.
            if let Err(status) = client.compact(request).await
                && status.code() != Code::OutOfRange
            {
                tracing::warn!(error = root_cause(&status), "cannot compact etcd");
            }
        });
    }
}

fn explained(status: Status) -> anyhow::Error {
    anyhow!("{}", status.message())
}

fn operation(key: String, value: Option<Bytes>) -> RequestOp {
    let request = match value {
        Some(value) => Request::RequestPut(PutRequest { key: key.into(), value, ..PutRequest::default() }),
        None => Request::RequestDeleteRange(DeleteRangeRequest { key: key.into(), ..DeleteRangeRequest::default() }),
    };
    RequestOp { request: Some(request) }
}

impl Backend for Etcd {
    fn describe(&self) -> String {
        let mut urls: Vec<_> =
            self.members.iter().map(|member| member.url.to_string().trim_end_matches('/').to_owned()).collect();
        urls.sort();
        format!("etcd at {}", urls.join(","))
    }

    async fn head(&mut self) -> Result<Option<Head>> {
        let found =
            self.read(RangeRequest { key: HEAD_KEY.into(), ..RangeRequest::default() }).await.map_err(explained)?;
        found.first().map(|(_, json)| Head::decode(json)).transpose()
    }

    async fn commit(&mut self, expected: Option<Head>, next: Head, entries: Vec<Entry>) -> Result<bool> {
        let (target, wanted) = match expected {
            Some(head) => (CompareTarget::Value, TargetUnion::Value(head.encode()?.into())),
            None => (CompareTarget::Create, TargetUnion::CreateRevision(0)),
        };
        let guard = Compare {
            result: CompareResult::Equal.into(),
            target: target.into(),
            key: HEAD_KEY.into(),
            range_end: Bytes::new(),
            target_union: Some(wanted),
        };
        let values: usize = entries.iter().filter_map(|entry| entry.value.as_ref()).map(Bytes::len).sum();
        let written = values + REVISION_BYTES * (entries.len() + 1);
        // The head goes last and the entries keep their order, so a reader of etcd's history can number each change.
        let mut success: Vec<_> = entries
            .into_iter()
            .map(|Entry { key, value }| operation(format!("{OBJECTS_PREFIX}{key}"), value))
            .collect();
        success.push(operation(HEAD_KEY.into(), Some(next.encode()?.into())));
        let request = TxnRequest { compare: vec![guard], success, failure: Vec::new() };
        let done = self.call(async |mut client| client.txn(request).await).await.map_err(explained)?;
        if let Some(header) = done.header.filter(|_| done.succeeded) {
            self.compact_if_due(written, header.revision);
        }
        Ok(done.succeeded)
    }

    async fn page(&mut self, after: &str) -> Result<Vec<(String, Bytes)>> {
        let (key, range_end) = (format!("{OBJECTS_PREFIX}{after}\0").into(), OBJECTS_END.into());
        let mut request = RangeRequest { key, range_end, limit: PAGE_KEYS, ..RangeRequest::default() };
        let found = loop {
            match self.read(request.clone()).await {
                Err(status)
                    if matches!(status.code(), Code::OutOfRange | Code::DeadlineExceeded) && request.limit > 4 =>
                {
                    request.limit /= 16;
                }
                other => break other.map_err(explained)?,
            }
        };
        let strip =
            |key: &[u8]| String::from_utf8_lossy(key.get(OBJECTS_PREFIX.len()..).unwrap_or_default()).into_owned();
        Ok(found.into_iter().map(|(key, value)| (strip(&key), value)).collect())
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
