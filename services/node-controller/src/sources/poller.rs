//! Asks the provider for its list each period, and looks up each host by itself, so that none waits for another.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use regex_lite::Regex;
use tokio::sync::Semaphore;

use super::flags::node_name;
use super::machine::Machine;
use super::provider::Provider;
use crate::fleet::Name;

const MAX_MACHINES: usize = 10_000;
const MAX_ADDRESSES: usize = 32;
/// Each holds a socket or a thread.
const MAX_LOOKUPS: usize = 256;

#[derive(Debug, PartialEq)]
pub enum News {
    Listed(BTreeMap<Name, Machine>),
    Failed,
    Resolved(Name, Vec<IpAddr>),
}

pub struct Poller {
    provider: Arc<dyn Provider>,
    period: Duration,
    pattern: Option<Regex>,
    list: BoxFuture<'static, Result<Vec<Machine>>>,
    lookups: FuturesUnordered<BoxFuture<'static, (Name, Result<Vec<IpAddr>>)>>,
    slots: Arc<Semaphore>,
    /// One lookup a node at a time, so that those of a slow name do not pile up.
    looking_up: HashSet<Name>,
    /// These two keep a lasting trouble to one line in the log.
    unresolved: HashSet<Name>,
    complaints: BTreeSet<String>,
}

impl Poller {
    pub fn new(provider: Arc<dyn Provider>, period: Duration, pattern: Option<Regex>) -> Self {
        let (lookups, looking_up, unresolved, complaints) = Default::default();
        let (list, slots) = (list_after(Duration::ZERO, provider.clone()), Arc::new(Semaphore::new(MAX_LOOKUPS)));
        Self { provider, period, pattern, list, lookups, slots, looking_up, unresolved, complaints }
    }

    /// It is safe to cancel.
    pub async fn next(&mut self) -> News {
        loop {
            tokio::select! {
                list = &mut self.list => {
                    self.list = list_after(self.period, self.provider.clone());
                    return self.listed(list);
                }
                Some((name, found)) = self.lookups.next() => {
                    self.looking_up.remove(&name);
                    match found {
                        Ok(addresses) => {
                            self.unresolved.remove(&name);
                            return News::Resolved(name, addresses);
                        }
                        Err(error) if self.unresolved.insert(name.clone()) => {
                            tracing::warn!(node = ?name, error = ?format!("{error:#}"), "cannot look up the node's address");
                        }
                        Err(_) => {}
                    }
                }
            }
        }
    }

    fn listed(&mut self, list: Result<Vec<Machine>>) -> News {
        let mut complaints = BTreeSet::new();
        let news = match list.and_then(|list| select(list, self.pattern.as_ref(), &mut complaints)) {
            Ok(machines) => {
                self.unresolved.retain(|name| machines.contains_key(name));
                machines.iter().for_each(|(name, machine)| self.look_up(name, machine));
                News::Listed(machines)
            }
            Err(error) => {
                complaints.insert(format!("cannot list the nodes: {error:#}"));
                News::Failed
            }
        };
        for complaint in complaints.difference(&self.complaints) {
            tracing::warn!(problem = ?complaint, "trouble with the provider");
        }
        self.complaints = complaints;
        news
    }

    fn look_up(&mut self, name: &Name, machine: &Machine) {
        let Some(host) = machine.host.clone().filter(|_| self.looking_up.len() < MAX_MACHINES) else { return };
        if !self.looking_up.insert(name.clone()) {
            return;
        }
        let (name, provider, slots) = (name.clone(), self.provider.clone(), self.slots.clone());
        let lookup = async move {
            let _slot = slots.acquire().await?;
            let mut addresses = provider.resolve(&host).await?;
            ensure!(!addresses.is_empty(), "{host} has no IPv4 address");
            addresses.sort_unstable();
            addresses.truncate(MAX_ADDRESSES);
            Ok(addresses)
        };
        self.lookups.push(lookup.map(|found| (name, found)).boxed());
    }
}

fn list_after(wait: Duration, provider: Arc<dyn Provider>) -> BoxFuture<'static, Result<Vec<Machine>>> {
    tokio::time::sleep(wait).then(async move |()| provider.list().await).boxed()
}

/// The machines that match, by their Nodes' names. A fault in one costs the others nothing.
fn select(
    mut list: Vec<Machine>,
    pattern: Option<&Regex>,
    complaints: &mut BTreeSet<String>,
) -> Result<BTreeMap<Name, Machine>> {
    let is_match = |name: &str, pattern: &Regex| pattern.is_match(name) || pattern.is_match(&name.to_ascii_lowercase());
    list.retain(|machine| pattern.is_none_or(|pattern| is_match(&machine.name, pattern)));
    ensure!(list.len() <= MAX_MACHINES, "it lists more than {MAX_MACHINES}");
    complaints.extend(list.is_empty().then(|| "it lists no node, or none that matches".into()));
    // Of two with one name, the same must win each time.
    list.sort_by_cached_key(|machine| {
        (machine.id.clone(), format!("{:?}", (&machine.addresses, machine.kubelet_port)))
    });
    let mut machines = BTreeMap::new();
    for mut machine in list {
        let name = match node_name(&machine.name) {
            Ok(name) => Name::from(name),
            Err(why) => {
                complaints.insert(why);
                continue;
            }
        };
        for bad in machine.addresses.extract_if(.., |address| !address.is_valid()) {
            complaints.insert(format!("{name} has the unusable {} address {:.100}", bad.r#type, bad.address));
        }
        machine.addresses.truncate(MAX_ADDRESSES);
        if *machines.entry(name.clone()).or_insert_with(|| machine.clone()) != machine {
            complaints.insert(format!("it lists several machines as {name}"));
        }
    }
    Ok(machines)
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::super::machine::Address;
    use super::*;

    #[derive(Default)]
    struct OneSlowName(AtomicUsize);

    #[tonic::async_trait]
    impl Provider for OneSlowName {
        async fn list(&self) -> Result<Vec<Machine>> {
            Ok(["a-slow", "b-failing", "c"].map(Machine::at).into())
        }

        async fn resolve(&self, host: &str) -> Result<Vec<IpAddr>> {
            if host == "a-slow" {
                self.0.fetch_add(1, Ordering::Relaxed);
                std::future::pending::<()>().await;
            }
            ensure!(host == "c");
            Ok(vec![[192, 0, 2, 1].into()])
        }
    }

    #[tokio::test]
    async fn a_slow_name_holds_up_nothing_and_is_asked_for_once() {
        let provider = Arc::new(OneSlowName::default());
        let (mut poller, mut answers) = (Poller::new(provider.clone(), Duration::from_millis(1), None), 0);
        while answers < 3 {
            match poller.next().await {
                News::Listed(machines) => assert_eq!(machines.len(), 3),
                News::Resolved(name, _) if &*name == "c" => answers += 1,
                other => panic!("{other:?}"),
            }
        }
        assert_eq!(provider.0.load(Ordering::Relaxed), 1);
    }

    #[test]
    fn a_list_is_filtered_and_its_faults_cost_only_themselves() {
        let with = |name, address: &str| Machine {
            addresses: vec![Address { r#type: "InternalIP".into(), address: address.into() }],
            ..Machine::at(name)
        };
        let mut list = vec![
            with("Web-1", "junk"),
            with("web-2", "192.0.2.2"),
            with("web-2", "192.0.2.1"),
            with("web 3", ""),
            with("db", ""),
        ];
        let (pattern, mut complaints) = (Regex::new("^web").unwrap(), BTreeSet::new());
        let machines = select(list.clone(), Some(&pattern), &mut complaints).unwrap();
        assert_eq!(
            Vec::from_iter(machines.iter().map(|(name, it)| (&**name, it.addresses.len()))),
            [("web-1", 0), ("web-2", 1)]
        );
        assert_eq!(complaints.len(), 3, "{complaints:?}");
        list.reverse();
        assert_eq!(select(list, Some(&pattern), &mut complaints).unwrap(), machines);
        assert!(select(vec![Machine::at("a"); MAX_MACHINES + 1], None, &mut complaints).is_err());
    }
}
