//! Which pod needs what, and what is known of each need. It does no I/O.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use muster_control::Update;
use tokio::task::AbortHandle;

use super::need::Need;
use super::stock::{Holding, Items, Stock};
use super::views::Item;
use crate::runtime::Uid;

struct Shelf {
    holding: Holding,
    users: BTreeSet<Uid>,
    follower: AbortHandle,
}

#[derive(Default)]
struct Account {
    needs: Vec<Arc<Need>>,
    /// The needs that have changed since the pod last asked.
    news: Vec<Arc<Need>>,
}

#[derive(Default)]
pub struct Shelves {
    shelves: BTreeMap<Arc<Need>, Shelf>,
    accounts: HashMap<Uid, Account>,
    /// From the node's disk, for needs that no pod has named yet.
    pub saved: BTreeMap<Need, Arc<Items>>,
}

impl Shelves {
    /// Makes these the pod's needs, and says whether any shelf came or went. `follow` starts to supply a new one.
    pub fn want(&mut self, uid: &Uid, needs: BTreeSet<Need>, follow: impl Fn(Arc<Need>) -> AbortHandle) -> bool {
        let mut account = self.accounts.remove(uid).unwrap_or_default();
        let mut has_changed = false;
        for old in account.needs.drain(..).filter(|old| !needs.contains(&**old)) {
            let Some(shelf) = self.shelves.get_mut(&old) else { continue };
            shelf.users.remove(uid);
            if shelf.users.is_empty() {
                shelf.follower.abort();
                has_changed |= self.shelves.remove(&old).is_some();
            }
        }
        for need in needs {
            let need = self.shelves.get_key_value(&need).map_or_else(|| Arc::new(need), |(known, _)| known.clone());
            let shelf = self.shelves.entry(need.clone()).or_insert_with(|| {
                has_changed = true;
                let holding = Holding { items: self.saved.remove(&*need), ..Holding::default() };
                Shelf { holding, users: BTreeSet::new(), follower: follow(need.clone()) }
            });
            shelf.users.insert(uid.clone());
            account.needs.push(need);
        }
        if !account.needs.is_empty() {
            self.accounts.insert(uid.clone(), account);
        }
        has_changed
    }

    pub fn stock(&self, uid: &Uid) -> Stock {
        let needs = self.accounts.get(uid).into_iter().flat_map(|account| &account.needs);
        Stock(needs.filter_map(|need| Some((Need::clone(need), self.shelves.get(need)?.holding.clone()))).collect())
    }

    pub fn take_news(&mut self, uid: &Uid) -> Vec<Arc<Need>> {
        self.accounts.get_mut(uid).map(|account| std::mem::take(&mut account.news)).unwrap_or_default()
    }

    /// Unset if the items are as before. Otherwise it gives the pods that should take another look.
    pub fn take_in(&mut self, need: &Arc<Need>, update: Update<Item>) -> Option<Vec<Uid>> {
        let Shelf { holding, users, .. } = self.shelves.get_mut(need)?;
        let differs = match update {
            Update::Interrupted(error) => {
                holding.trouble = Some(error);
                return None;
            }
            Update::Listed { objects, .. } => {
                let items = Arc::new(objects.into_iter().map(|(key, item)| (key.name.to_string(), item)).collect());
                holding.items.replace(Arc::clone(&items)) != Some(items)
            }
            Update::Changed { changes, .. } => changes.into_iter().fold(false, |differs, (key, item)| {
                let items = holding.items.get_or_insert_default();
                if items.get(&*key.name) == item.as_ref() {
                    return differs;
                }
                match item {
                    Some(item) => Arc::make_mut(items).insert(key.name.to_string(), item),
                    None => Arc::make_mut(items).remove(&*key.name),
                };
                true
            }),
        };
        holding.trouble = None;
        match (std::mem::replace(&mut holding.is_heard, true), differs, &**need) {
            (true, false, _) => return None,
            // Services count only at a container's start, and a missing one holds nothing up.
            (true, true, Need::Service(_) | Need::Services(_)) => return Some(Vec::new()),
            _ => {}
        }
        for uid in &*users {
            let news = self.accounts.get_mut(uid).map(|account| &mut account.news);
            news.filter(|news| !news.contains(need)).into_iter().for_each(|news| news.push(need.clone()));
        }
        Some(users.iter().cloned().collect())
    }

    /// All that may go to the node's disk.
    pub fn savable(&self) -> Vec<(&Need, &Items)> {
        let held = self.shelves.iter().filter_map(|(need, shelf)| Some((&**need, &**shelf.holding.items.as_ref()?)));
        held.chain(self.saved.iter().map(|(need, items)| (need, &**items)))
            .filter(|(need, _)| !need.is_secret())
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use muster_objects::{ApiError, Key};

    use super::super::need::Named;
    use super::super::views::{ConfigMap, Secret};
    use super::*;

    fn named() -> Named {
        Named { namespace: "shop".into(), name: "x".into() }
    }

    fn listed(item: Item) -> Update<Item> {
        Update::Listed { objects: [(Key::new("shop", "x"), item)].into(), version: 1 }
    }

    fn idle(_: Arc<Need>) -> AbortHandle {
        tokio::spawn(std::future::pending::<()>()).abort_handle()
    }

    #[tokio::test]
    async fn pods_share_a_watch_and_hear_only_of_real_changes() {
        let (mut shelves, need, started) = (Shelves::default(), Arc::new(Need::ConfigMap(named())), Cell::new(0));
        let pods = ["a", "b"].map(Uid::from);
        for uid in &pods {
            shelves.want(uid, [Need::clone(&need)].into(), |need| {
                started.set(started.get() + 1);
                idle(need)
            });
        }
        let empty = || listed(Item::ConfigMap(ConfigMap::default()));
        assert_eq!((started.get(), shelves.take_in(&need, empty())), (1, Some(pods.to_vec())));
        assert_eq!([shelves.take_news(&pods[0]).len(), shelves.take_news(&pods[0]).len()], [1, 0]);
        assert_eq!(shelves.take_in(&need, Update::Interrupted(ApiError::unavailable("down"))), None);
        assert_eq!((shelves.take_in(&need, empty()), shelves.savable().len()), (None, 1));

        assert!(!shelves.want(&pods[0], BTreeSet::new(), idle));
        let removal = Update::Changed { changes: vec![(Key::new("shop", "x"), None)], version: 2 };
        assert_eq!(shelves.take_in(&need, removal), Some(vec![pods[1].clone()]));
        assert!(shelves.want(&pods[1], BTreeSet::new(), idle));
        assert!(shelves.shelves.is_empty() && shelves.accounts.is_empty());
    }

    #[tokio::test]
    async fn secrets_are_never_offered_to_the_disk() {
        let (mut shelves, need) = (Shelves::default(), Need::Secret(named()));
        shelves.want(&"a".into(), [need.clone()].into(), idle);
        assert!(shelves.take_in(&Arc::new(need), listed(Item::Secret(Secret::default()))).is_some());
        assert!(shelves.savable().is_empty());
    }
}
