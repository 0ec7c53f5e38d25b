//! Rolls a workload that asks for it when a ConfigMap or Secret that it uses changes, by annotating its template.

mod key;
mod plan;
mod view;

use std::collections::HashMap;
use std::convert::Infallible;

use jiff::Timestamp;
use muster_control::{Change, Controller, Index, Mirror, Outcome, Plan, Recorder, Severity, Store, Subject, writes};
use muster_objects::Key;
use muster_objects::well_known::{CONFIG_MAPS, DAEMON_SETS, DEPLOYMENTS, SECRETS, STATEFUL_SETS};
use muster_proto::v1::{Collection, Write};
use muster_rpc::Service;
use ring::hmac;

use self::view::{Asks, Contents, Source, Workload};

pub async fn run(store: &Store) -> Infallible {
    tokio::select! {
        never = while_asked(store, DEPLOYMENTS, "Deployment") => never,
        never = while_asked(store, DAEMON_SETS, "DaemonSet") => never,
        never = while_asked(store, STATEFUL_SETS, "StatefulSet") => never,
    }
}

/// ConfigMaps and Secrets are watched only while a workload of the kind asks.
async fn while_asked(store: &Store, resource: &'static str, kind: &'static str) -> Infallible {
    let (mut workloads, mut asking) = (Mirror::<Asks>::new(store, Collection::all(resource)), 0);
    let mut until_any_asks_is = async |wanted: bool| {
        while (asking > 0) != wanted {
            for Change { old, new, .. } in workloads.changed().await {
                let [old, new] = [old, new].map(|view| usize::from(view.is_some_and(|asks| asks.0)));
                asking = asking + new - old;
            }
        }
    };
    loop {
        until_any_asks_is(true).await;
        let work =
            async { muster_control::run(Roller::new(store, resource, kind, key::obtain(store).await), store).await };
        tokio::select! {
            never = Box::pin(work) => return never,
            () = until_any_asks_is(false) => {}
        }
    }
}

struct Roller {
    resource: &'static str,
    kind: &'static str,
    key: hmac::Key,
    workloads: Mirror<Workload>,
    config_maps: Mirror<Contents>,
    secrets: Mirror<Contents>,
    /// Workloads, by what they use. A ConfigMap and a Secret of one name share an entry.
    users: Index<Key>,
    /// The event of each roll that is being written.
    rolling: HashMap<Key, (Subject, String)>,
    recorder: Recorder,
}

impl Roller {
    fn new(store: &Store, resource: &'static str, kind: &'static str, key: hmac::Key) -> Self {
        Self {
            resource,
            kind,
            key,
            workloads: Mirror::new(store, Collection::all(resource)),
            config_maps: Mirror::new(store, Collection::all(CONFIG_MAPS)),
            secrets: Mirror::new(store, Collection::all(SECRETS)),
            users: Index::default(),
            rolling: HashMap::new(),
            recorder: Recorder::start(store, Service::Controllers.name(), ""),
        }
    }

    fn workload_changed(&mut self, Change { key, old, new }: Change<Workload>) -> Key {
        let used = |(_, name): &(Source, Box<str>)| Key::new(&key.namespace, name);
        old.iter().flat_map(|old| old.uses.keys()).for_each(|it| self.users.remove(&used(it), &key));
        new.iter().flat_map(|new| new.uses.keys()).for_each(|it| self.users.insert(used(it), key.clone()));
        key
    }

    fn users_of(&self, changes: &[Change<Contents>]) -> Vec<Key> {
        changes.iter().flat_map(|change| self.users.get(&change.key)).cloned().collect()
    }
}

impl Controller for Roller {
    type Key = Key;

    async fn observe(&mut self) -> Vec<Key> {
        tokio::select! {
            // One apply often changes a ConfigMap and then a workload, and should roll it once.
            biased;
            changes = self.config_maps.changed() => self.users_of(&changes),
            changes = self.secrets.changed() => self.users_of(&changes),
            changes = self.workloads.changed() => changes.into_iter().map(|it| self.workload_changed(it)).collect(),
        }
    }

    fn versions(&self) -> impl Iterator<Item = (&str, Option<u64>)> {
        let sources = [(CONFIG_MAPS, self.config_maps.version()), (SECRETS, self.secrets.version())];
        [(self.resource, self.workloads.version())].into_iter().chain(sources)
    }

    fn plan(&mut self, key: &Key, _: Timestamp) -> Plan {
        let Some(workload) = self.workloads.get(key) else { return Plan::default() };
        let contents_of = |source, name: &str| {
            let objects = if source == Source::Secret { &self.secrets } else { &self.config_maps };
            objects.get(&Key::new(&key.namespace, name)).map(|contents| &**contents)
        };
        let Some(decision) = plan::decide(workload, &self.key, contents_of) else { return Plan::default() };
        if !decision.changed.is_empty() {
            let subject = Subject { api_version: "apps/v1", ..Subject::new(self.kind, key, &workload.uid) };
            let message = format!("Rolling for a change to {}", decision.changed.join(", "));
            self.rolling.insert(key.clone(), (subject, message));
        }
        Plan {
            writes: vec![writes::merge_patch(writes::target(self.resource, key), &decision.patch)],
            again_after: None,
        }
    }

    fn applied(&mut self, key: &Key, _: &[Write], outcomes: &[Outcome]) {
        if let Some((subject, message)) = self.rolling.remove(key)
            && outcomes.iter().all(|outcome| outcome.result.is_ok())
        {
            self.recorder.record(subject, Severity::Normal, "ConfigChanged", message);
        }
    }
}
