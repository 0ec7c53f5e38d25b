//! Spreads endpoints over slices. Every proxy is sent each slice that changes, so an endpoint stays where it is and
//! newcomers go where a write is due anyway.

use std::collections::BTreeMap;

use super::view::{Endpoint, Port, Slice};
use super::wanted::Groups;

/// As in Kubernetes.
pub const MAX_ENDPOINTS: usize = 100;

/// What one slice should hold.
#[derive(Default)]
pub struct Bin<'a> {
    pub ports: &'a [Port],
    pub endpoints: Vec<&'a Endpoint>,
}

impl Bin<'_> {
    pub fn is_held_by(&self, slice: &Slice) -> bool {
        *self.ports == *slice.ports && self.endpoints.iter().copied().eq(&slice.endpoints)
    }

    fn room(&self) -> usize {
        MAX_ENDPOINTS.saturating_sub(self.endpoints.len())
    }
}

/// Pods on the host's network share an address.
fn identity(endpoint: &Endpoint) -> (&[Box<str>], Option<&str>) {
    (&endpoint.addresses, endpoint.host.target_ref.as_ref().map(|target| &*target.name))
}

/// One bin for each slice, in order, and then one for each new slice. A slice whose bin is empty is not needed.
pub fn pack<'a>(groups: &'a Groups, slices: &[&'a Slice]) -> Vec<Bin<'a>> {
    let by_identity = |endpoints: &'a Vec<Endpoint>| endpoints.iter().rev().map(|it| (identity(it), it)).collect();
    let mut unplaced: BTreeMap<&[Port], BTreeMap<_, _>> =
        groups.iter().map(|(ports, endpoints)| (&**ports, by_identity(endpoints))).collect();
    let keep = |slice: &&'a Slice| {
        let mut group = unplaced.get_mut(&*slice.ports);
        let kept = slice.endpoints.iter().filter_map(|endpoint| group.as_mut()?.remove(&identity(endpoint)));
        Bin { ports: &slice.ports, endpoints: kept.take(MAX_ENDPOINTS).collect() }
    };
    let mut bins: Vec<_> = slices.iter().map(keep).collect();

    let mut fresh = Vec::new();
    for (ports, newcomers) in unplaced {
        let mut newcomers = newcomers.into_values();
        for (bin, slice) in bins.iter_mut().zip(slices) {
            if bin.ports == ports && !bin.is_held_by(slice) {
                bin.endpoints.extend(newcomers.by_ref().take(bin.room()));
            }
        }
        while newcomers.len() > 0 {
            // One more write is due either way, and it might as well not add a slice.
            let fitting = bins.iter_mut().filter(|bin| bin.ports == ports && bin.room() >= newcomers.len());
            match fitting.min_by_key(|bin| bin.room()) {
                Some(bin) => bin.endpoints.extend(newcomers.by_ref()),
                None => fresh.push(Bin { ports, endpoints: newcomers.by_ref().take(MAX_ENDPOINTS).collect() }),
            }
        }
    }
    // To rewrite an emptied slice is one write, where to delete it and create another would be two.
    let mut fresh = fresh.into_iter();
    bins.iter_mut().filter(|bin| bin.endpoints.is_empty()).for_each(|bin| *bin = fresh.next().unwrap_or_default());
    bins.extend(fresh);
    bins
}
