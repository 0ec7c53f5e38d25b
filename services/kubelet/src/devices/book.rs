//! Which devices there are, and which container has which. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::runtime::{Grant, Uid};

#[derive(Default, Serialize, Deserialize)]
pub struct Book {
    /// Every resource that a plugin has ever registered.
    pub resources: BTreeMap<String, Stock>,
    assignments: Vec<Assignment>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Stock {
    /// Whether each is healthy. After a restart, nothing is known until the plugin tells it again.
    #[serde(skip)]
    pub devices: BTreeMap<String, bool>,
}

/// One container's need of one resource.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Want {
    pub uid: Uid,
    pub container: String,
    pub resource: String,
    pub count: usize,
    /// An init container's devices can serve the containers after it too.
    pub ends_first: bool,
}

#[derive(Serialize, Deserialize)]
struct Assignment {
    want: Want,
    ids: Vec<String>,
    /// Unset until the plugin has answered.
    grant: Option<Grant>,
}

/// The healthy devices that a container may get.
pub struct Choice {
    /// Its pod has these already.
    pub own: Vec<String>,
    pub free: Vec<String>,
}

impl Book {
    /// Takes back the devices of the other pods.
    pub fn keep(&mut self, may_run: impl Fn(&Uid) -> bool) {
        self.assignments.retain(|each| may_run(&each.want.uid));
    }

    /// What the container had in its last run, if that is all still healthy.
    pub fn assigned(&self, want: &Want) -> Option<(Vec<String>, Grant)> {
        let found = self.assignments.iter().find(|each| each.want == *want)?;
        let healthy: BTreeSet<_> = self.healthy(&want.resource).collect();
        found.ids.iter().all(|id| healthy.contains(id)).then(|| found.ids.clone()).zip(found.grant.clone())
    }

    /// Fails, in Kubernetes' words, unless there are enough.
    pub fn choice(&self, want: &Want) -> Result<Choice> {
        let Want { resource, count, .. } = want;
        let mut healthy = self.healthy(resource).peekable();
        ensure!(healthy.peek().is_some(), "no healthy devices present; cannot allocate unhealthy devices {resource}");
        let (mut own, mut taken) = (BTreeSet::new(), BTreeSet::new());
        for each in self.assignments.iter().filter(|each| each.want.resource == *resource) {
            let is_usable =
                each.want == *want || (each.want.uid == want.uid && (each.want.ends_first || want.ends_first));
            if is_usable { &mut own } else { &mut taken }.extend(&each.ids);
        }
        let (mut own, free): (Vec<_>, Vec<_>) =
            healthy.filter(|id| !taken.contains(id)).cloned().partition(|id| own.contains(id));
        let available = own.len() + free.len();
        ensure!(
            available >= *count,
            "requested number of devices unavailable for {resource}. Requested: {count}, Available: {available}"
        );
        own.truncate(*count);
        Ok(Choice { own, free })
    }

    /// Sets devices aside. The plugin's preference counts as far as those are free.
    pub fn assign(&mut self, want: &Want, preferred: &[String]) -> Result<Vec<String>> {
        let Choice { mut own, mut free } = self.choice(want)?;
        free.sort_by_key(|id| !preferred.contains(id));
        own.extend(free);
        own.truncate(want.count);
        self.settle(want, None);
        self.assignments.push(Assignment { want: want.clone(), ids: own.clone(), grant: None });
        Ok(own)
    }

    /// Without a grant, the devices are free again.
    pub fn settle(&mut self, want: &Want, grant: Option<Grant>) {
        self.assignments.retain(|each| grant.is_some() || each.want != *want);
        if let Some(found) = self.assignments.iter_mut().find(|each| each.want == *want) {
            found.grant = grant;
        }
    }

    fn healthy(&self, resource: &str) -> impl Iterator<Item = &String> {
        let devices = self.resources.get(resource).into_iter().flat_map(|stock| &stock.devices);
        devices.filter(|(_, is_healthy)| **is_healthy).map(|(id, _)| id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stock(book: &mut Book, healthy: &str) {
        let devices = ["a", "b", "c"].map(|id| (id.to_owned(), healthy.contains(id))).into();
        book.resources.insert("example.com/gpu".into(), Stock { devices });
    }

    fn want(uid: &str, container: &str, count: usize) -> Want {
        let resource = "example.com/gpu".into();
        Want { uid: uid.into(), container: container.into(), resource, count, ends_first: container == "init" }
    }

    #[test]
    fn no_device_serves_two_containers_at_once_and_an_init_containers_are_used_again() {
        let mut book = Book::default();
        stock(&mut book, "abc");
        assert_eq!(book.assign(&want("one", "init", 2), &["c".into(), "unknown".into()]).unwrap(), ["c", "a"]);
        assert_eq!(book.assign(&want("one", "main", 1), &[]).unwrap(), ["a"]);
        assert_eq!(book.assign(&want("one", "other", 1), &[]).unwrap(), ["c"]);
        let refusal = book.assign(&want("two", "main", 2), &[]).unwrap_err().to_string();
        assert!(refusal.ends_with("Requested: 2, Available: 1"), "{refusal}");
        book.keep(|uid| &**uid != "one");
        assert_eq!(book.assign(&want("two", "main", 2), &[]).unwrap(), ["a", "b"]);
    }

    #[test]
    fn a_container_keeps_its_devices_over_a_restart_for_as_long_as_they_are_healthy() {
        let (mut book, want) = (Book::default(), want("one", "main", 2));
        stock(&mut book, "bc");
        book.assign(&want, &[]).unwrap();
        book.settle(&want, Some(Grant::default()));
        let mut book: Book = serde_json::from_slice(&serde_json::to_vec(&book).unwrap()).unwrap();
        assert!(book.assign(&want, &[]).unwrap_err().to_string().starts_with("no healthy devices present"));
        stock(&mut book, "abc");
        assert_eq!(book.assigned(&want).unwrap().0, ["b", "c"]);
        stock(&mut book, "ac");
        assert_eq!(book.assigned(&want), None);
        assert_eq!(book.assign(&want, &[]).unwrap(), ["c", "a"]);
    }
}
