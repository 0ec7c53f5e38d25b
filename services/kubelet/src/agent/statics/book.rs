//! Which static pods are wanted, which are on the node, and which mirrors the store has. It does no I/O.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use muster_control::Update;
use muster_objects::{Key, time};
use muster_proto::v1::Object;
use serde_json::{Value, json};

use super::manifest::StaticPod;
use crate::agent::Entry;
use crate::runtime::Uid;

#[derive(Default)]
pub struct Book {
    wanted: BTreeMap<Key, Arc<StaticPod>>,
    /// A changed pod waits until its forerunner has gone, since the two would want the same ports and files.
    present: BTreeMap<Key, Present>,
    mirrors: BTreeMap<Key, Mirror>,
    is_listed: bool,
}

struct Present {
    pod: Arc<StaticPod>,
    since: Timestamp,
    /// When it was found to be no longer wanted.
    dismissed: Option<Timestamp>,
    /// The last that a mirror held, which outlasts the mirror.
    status: Value,
}

struct Mirror {
    uid: Uid,
    /// The static pod that it shows. Unset once it is being deleted.
    of: Option<Uid>,
    version: u64,
    status: Value,
}

#[derive(Debug)]
pub enum Chore {
    Create(Arc<StaticPod>),
    Delete(Key, Uid),
}

impl Book {
    pub fn want(&mut self, wanted: BTreeMap<Key, Arc<StaticPod>>, now: Timestamp) {
        self.wanted = wanted;
        for (key, present) in &mut self.present {
            if self.wanted.get(key).is_none_or(|wanted| wanted.uid != present.pod.uid) {
                present.dismissed.get_or_insert(now);
            }
        }
        self.let_in(now);
    }

    /// Nothing of a dismissed pod runs any more.
    pub fn has_left(&mut self, uid: &Uid, now: Timestamp) {
        self.present.retain(|_, present| present.pod.uid != *uid || present.dismissed.is_none());
        self.let_in(now);
    }

    fn let_in(&mut self, since: Timestamp) {
        for (key, pod) in &self.wanted {
            let new = || Present { pod: pod.clone(), since, dismissed: None, status: json!({}) };
            self.present.entry(key.clone()).or_insert_with(new);
        }
    }

    /// Takes the mirrors out of an update, since they are not to be run. Says whether any has changed.
    pub fn sift(&mut self, update: &mut Update<Entry>) -> bool {
        match update {
            Update::Interrupted(_) => false,
            Update::Listed { objects, .. } => {
                let mirrors = objects.extract_if(.., |_, entry| entry.mirror_of.is_some());
                self.mirrors = mirrors.map(|(key, entry)| (key, Mirror::from(entry))).collect();
                self.is_listed = true;
                true
            }
            Update::Changed { changes, .. } => changes.iter_mut().fold(false, |any, (key, entry)| {
                match entry.take_if(|entry| entry.mirror_of.is_some()) {
                    Some(entry) => {
                        self.mirrors.insert(key.clone(), entry.into());
                        true
                    }
                    None => self.mirrors.remove(key).is_some() || any,
                }
            }),
        }
    }

    /// Each pod as its worker sees it: the manifest, with the status and version of its mirror. Version 0 means none.
    pub fn objects(&mut self) -> Vec<(Key, Object)> {
        let object = |(key, present): (&Key, &mut Present)| {
            let mirror = self.mirrors.get(key).filter(|mirror| mirror.shows(present));
            if let Some(mirror) = mirror {
                present.status.clone_from(&mirror.status);
            }
            let mut pod = present.pod.complete.clone();
            pod["status"] = present.status.clone();
            pod["metadata"]["creationTimestamp"] = json!(time::format(present.since));
            pod["metadata"]["deletionTimestamp"] = json!(present.dismissed.map(time::format));
            let resource_version = mirror.map_or(0, |mirror| mirror.version);
            (key.clone(), Object { json: pod.to_string().into(), resource_version })
        };
        self.present.iter_mut().map(object).collect()
    }

    /// The writes that the mirrors need. That of a dismissed pod goes first, which takes the pod out of its Services.
    pub fn chores(&self) -> Vec<Chore> {
        let is_stale = |(key, mirror): &(&Key, &Mirror)| self.present.get(key).is_none_or(|it| !mirror.shows(it));
        let stale = self.mirrors.iter().filter(is_stale);
        let is_unshown = |(key, present): &(&Key, &Present)| {
            self.is_listed && present.dismissed.is_none() && !self.mirrors.contains_key(key)
        };
        let missing = self.present.iter().filter(is_unshown).map(|(_, present)| Chore::Create(present.pod.clone()));
        stale.map(|(key, mirror)| Chore::Delete(key.clone(), mirror.uid.clone())).chain(missing).collect()
    }
}

impl Mirror {
    fn shows(&self, present: &Present) -> bool {
        present.dismissed.is_none() && self.of.as_ref() == Some(&present.pod.uid)
    }
}

impl From<Entry> for Mirror {
    fn from(entry: Entry) -> Self {
        let pod: Value = serde_json::from_slice(&entry.json).unwrap_or_default();
        let of = entry.mirror_of.filter(|_| pod["metadata"]["deletionTimestamp"].is_null());
        let status = pod.get("status").cloned().unwrap_or(json!({}));
        Self { uid: entry.uid, of, version: entry.version, status }
    }
}

#[cfg(test)]
mod tests {
    use super::super::manifest::tests::web;
    use super::*;

    const NOW: Timestamp = Timestamp::UNIX_EPOCH;

    fn want(book: &mut Book, image: &str) -> Arc<StaticPod> {
        let pod = Arc::new(web(image));
        book.want([(pod.key.clone(), pod.clone())].into(), NOW);
        pod
    }

    fn list(book: &mut Book, shown: Option<&StaticPod>) {
        let entry = |pod: &StaticPod| {
            let mut mirror = pod.mirror("n", "node-uid");
            mirror["metadata"]["uid"] = json!("mirror");
            mirror["metadata"]["creationTimestamp"] = json!(NOW);
            mirror["status"] = json!({"phase": "Running"});
            (pod.key.clone(), Entry::read(&Object { json: mirror.to_string().into(), resource_version: 7 }).unwrap())
        };
        let mut update = Update::Listed { objects: shown.map(entry).into_iter().collect(), version: 7 };
        book.sift(&mut update);
        assert!(matches!(update, Update::Listed { objects, .. } if objects.is_empty()));
    }

    /// The pod's UID, version and phase, and whether it is to stop.
    fn only(book: &mut Book) -> Value {
        let [(_, object)] = &book.objects()[..] else { panic!("there is not just one pod") };
        let pod: Value = serde_json::from_slice(&object.json).unwrap();
        let is_ending = !pod["metadata"]["deletionTimestamp"].is_null();
        json!([pod["metadata"]["uid"], object.resource_version, pod["status"]["phase"], is_ending])
    }

    #[test]
    fn a_pod_runs_with_or_without_its_mirror() {
        let mut book = Book::default();
        let pod = want(&mut book, "app:1");
        assert_eq!((only(&mut book), book.chores().len()), (json!([pod.uid, 0, null, false]), 0));
        list(&mut book, Some(&pod));
        assert_eq!((only(&mut book), book.chores().len()), (json!([pod.uid, 7, "Running", false]), 0));
        list(&mut book, None);
        assert_eq!(only(&mut book), json!([pod.uid, 0, "Running", false]));
        assert!(matches!(book.chores()[..], [Chore::Create(_)]));
    }

    #[test]
    fn a_changed_pod_starts_once_the_old_one_has_left() {
        let mut book = Book::default();
        let old = want(&mut book, "app:1");
        list(&mut book, Some(&old));
        let new = want(&mut book, "app:2");
        assert_eq!((&only(&mut book)[0], &only(&mut book)[3]), (&json!(old.uid), &json!(true)));
        assert!(matches!(book.chores()[..], [Chore::Delete(..)]));
        book.has_left(&old.uid, NOW);
        assert_eq!(only(&mut book), json!([new.uid, 0, null, false]));
    }
}
