//! What the data file makes of power cuts and damage.

mod damage;
mod disk;
mod power;

use std::collections::BTreeMap;

use anyhow::Result;
use bytes::Bytes;
use fastrand::Rng;

use self::disk::Disk;
use super::volume::Volume;
use crate::backend::{Entry, Head};

#[derive(Clone, Default, PartialEq)]
struct Contents {
    head: Option<Head>,
    objects: BTreeMap<String, Bytes>,
}

impl Contents {
    fn of(volume: &Volume) -> Result<Self> {
        let mut objects = BTreeMap::<String, Bytes>::new();
        loop {
            let page = volume.page(objects.keys().next_back().map_or("", String::as_str))?;
            if page.is_empty() {
                return Ok(Self { head: volume.head(), objects });
            }
            objects.extend(page);
        }
    }

    /// A random commit, and the contents after it.
    fn change(&self, random: &mut Rng, max_bytes: usize) -> (Head, Vec<Entry>, Self) {
        let last = self.head.unwrap_or(Head { format: 1, epoch: 0, version: 0 });
        let head = Head { version: last.version + 1, ..last };
        let (mut objects, mut entries) = (self.objects.clone(), Vec::new());
        for key in random.choose_multiple(0..12, 3).into_iter().map(|index| format!("key-{index}")) {
            let value = (random.u8(..4) > 0).then(|| Bytes::from(vec![random.u8(1..); random.usize(1..max_bytes)]));
            match &value {
                Some(value) => objects.insert(key.clone(), value.clone()),
                None => objects.remove(&key),
            };
            entries.push(Entry { key, value });
        }
        (head, entries, Self { head: Some(head), objects })
    }
}

/// A data file with no commit, and its seal.
fn new_disks() -> [Disk; 2] {
    let disks = [(); 2].map(|()| Disk::holding(Vec::new()));
    Volume::create(disks[0].clone()).unwrap();
    disks
}
