//! Single reads and writes, timed while pods are deleted and replaced.

use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use http::Method;
use indicatif::ProgressBar;
use muster_objects::Reason;
use serde_json::{Value, json};
use tokio::time::{Instant, interval};

use super::figures::{Churn, Spread};
use super::load::Load;
use crate::Api;
use crate::discovery::with_query;
use crate::output::{items, text};

const PROBE_PERIOD: Duration = Duration::from_millis(20);
/// Of each sort, at once.
const MAX_PROBES: usize = 50;

/// Each probe has a connection of its own, so that it waits for nothing in this process.
pub async fn run(load: &Load, probes: [Api; 2], rate: u16, length: Duration, bar: &ProgressBar) -> Result<Churn> {
    let maps = format!("{}/configmaps", load.base());
    let map = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "probe"}});
    load.api.request(Method::POST, &maps, Some(&map)).await?;
    let (path, began, [reader, writer]) = (format!("{maps}/probe"), Instant::now(), probes);
    let end = began.checked_add(length).context("--churn-for is too long")?;
    let (deleted, read, write) = tokio::try_join!(
        delete_pods(load, rate, end, bar),
        probe(&reader, Method::GET, &path, |_| None, end),
        probe(&writer, Method::PATCH, &path, |count| Some(json!({"data": {"count": count.to_string()}})), end),
    )?;
    Ok(Churn { pods_deleted_per_second: f64::from(deleted) / began.elapsed().as_secs_f64(), read, write })
}

async fn delete_pods(load: &Load, rate: u16, end: Instant, bar: &ProgressBar) -> Result<u32> {
    let (pods, mut ticks) = (format!("{}/pods", load.base()), interval(Duration::from_secs(1) / u32::from(rate)));
    let (mut deleted, mut names, mut token) = (0, Vec::new(), String::new());
    while ticks.tick().await < end && Instant::now() < end {
        if names.is_empty() {
            let query = with_query(&pods, &[("limit", "100"), ("continue", &std::mem::take(&mut token))]);
            let page = match load.api.request(Method::GET, &query, None).await {
                Err(error) if error.reason == Reason::Expired => continue,
                page => page?,
            };
            let live = items(&page["items"]).iter().filter(|pod| pod["metadata"]["deletionTimestamp"].is_null());
            names.extend(live.map(|pod| text(&pod["metadata"]["name"]).to_owned()));
            token = text(&page["metadata"]["continue"]).into();
        }
        let Some(name) = names.pop() else { continue };
        match load.api.request(Method::DELETE, &format!("{pods}/{name}"), None).await {
            Err(error) if error.reason == Reason::NotFound => {}
            ended => deleted += ended.map(|_| 1)?,
        }
        bar.set_position(bar.elapsed().as_secs());
    }
    Ok(deleted)
}

/// Requests start on a schedule, and none waits for an earlier one's answer. So a stall counts against every request that
/// falls into it, as it would with that many clients.
async fn probe(
    api: &Api,
    method: Method,
    path: &str,
    body: impl Fn(usize) -> Option<Value>,
    end: Instant,
) -> Result<Option<Spread>> {
    let (mut ticks, mut under_way, mut samples) = (interval(PROBE_PERIOD), FuturesUnordered::new(), Vec::new());
    let timed = async |due: Instant, count| {
        // A timer's own lateness is not the server's. A wait for a place is.
        let began = if due.elapsed() > PROBE_PERIOD { due } else { Instant::now() };
        api.request(method.clone(), path, body(count).as_ref()).await.map(|_| began.elapsed())
    };
    let mut is_over = false;
    loop {
        tokio::select! {
            Some(sample) = under_way.next() => samples.push(sample?),
            due = ticks.tick(), if !is_over && under_way.len() < MAX_PROBES => match due < end {
                true => under_way.push(timed(due, samples.len() + under_way.len())),
                false => is_over = true,
            },
            else => return Ok(Spread::of(samples)),
        }
    }
}
