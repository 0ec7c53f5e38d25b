//! How many pods each ReplicaSet should have next.

use std::cmp::Reverse;

use super::view::Spec;

/// A ReplicaSet whose status is settled.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Size {
    pub wanted: usize,
    pub available: usize,
    pub terminating: usize,
}

pub struct Sets<'a> {
    /// Oldest first.
    pub sizes: &'a [Size],
    /// Whether the last one has the Deployment's template. Only a paused Deployment lacks such a set.
    pub has_current: bool,
    /// The pods of sets that are being deleted, which take room but cannot be counted on.
    pub leaving: usize,
    /// Whether `replicas` has changed since the sets were last sized.
    pub is_rescaled: bool,
}

/// One number for each set. The bounds hold whichever of the changes are made, and in any order.
pub fn next(spec: &Spec, sets: &Sets<'_>) -> Vec<usize> {
    let mut next: Vec<_> = sets.sizes.iter().map(|size| size.wanted).collect();
    if spec.paused || (sets.is_rescaled && !spec.recreates()) {
        scale(spec, sets, &mut next);
    } else if spec.recreates() {
        recreate(spec, sets, &mut next);
    } else {
        roll(spec, sets, &mut next);
    }
    next
}

/// The size of one set once it has moved as far towards `replicas` as there is room.
fn filled(spec: &Spec, sets: &Sets<'_>, index: usize) -> usize {
    let others = sets.sizes.iter().enumerate().filter(|(other, _)| *other != index).map(|(_, size)| size);
    let room = if spec.recreates() {
        let is_alone = sets.leaving + others.map(|size| size.wanted + size.terminating).sum::<usize>() == 0;
        if is_alone { spec.replicas } else { 0 }
    } else {
        spec.most_pods().saturating_sub(sets.leaving + others.map(|size| size.wanted).sum::<usize>())
    };
    room.max(sets.sizes.get(index).map_or(0, |size| size.wanted)).min(spec.replicas)
}

fn recreate(spec: &Spec, sets: &Sets<'_>, next: &mut [usize]) {
    let Some((current, old)) = next.split_last_mut() else { return };
    old.fill(0);
    *current = filled(spec, sets, old.len());
}

fn roll(spec: &Spec, sets: &Sets<'_>, next: &mut [usize]) {
    let (Some((current, old)), Some(newest)) = (next.split_last_mut(), sets.sizes.last()) else { return };
    *current = filled(spec, sets, old.len());
    // Old pods that are not available go first, but no faster than new ones prove themselves: they may recover.
    let serving = newest.available.min(*current);
    let mut dispensable = (old.iter().sum::<usize>() + serving).saturating_sub(spec.fewest_available());
    for spares_available in [true, false] {
        for (wanted, size) in old.iter_mut().zip(sets.sizes) {
            let cut = dispensable.min(wanted.saturating_sub(if spares_available { size.available } else { 0 }));
            *wanted -= cut;
            dispensable -= cut;
        }
    }
}

/// Follows `replicas` without taking the rollout further.
fn scale(spec: &Spec, sets: &Sets<'_>, next: &mut [usize]) {
    let mut active = sets.sizes.iter().enumerate().filter(|(_, size)| size.wanted > 0).map(|(index, _)| index);
    let (first, is_mixed) = (active.next(), active.next().is_some());
    let is_complete = sets.has_current && sets.sizes.last().is_some_and(|size| size.available >= spec.replicas);
    if !is_mixed {
        let index = first.unwrap_or(next.len().saturating_sub(1));
        next.get_mut(index).into_iter().for_each(|wanted| *wanted = filled(spec, sets, index));
    } else if is_complete {
        next.fill(0);
        next.last_mut().into_iter().for_each(|wanted| *wanted = spec.replicas);
    } else if sets.is_rescaled {
        share_out(spec.most_pods().saturating_sub(sets.leaving), next);
        keep_available(spec.fewest_available(), sets.sizes, next);
    }
}

/// Makes the sizes add up to `total` in their present proportions. Of equal claims to a last pod, the newer wins.
fn share_out(total: usize, next: &mut [usize]) {
    let before = next.iter().sum::<usize>().max(1);
    let mut shares: Vec<_> = next.iter_mut().rev().map(|wanted| (*wanted * total, wanted)).collect();
    shares.sort_by_key(|(share, _)| Reverse(share % before));
    let left_over = total - shares.iter().map(|(share, _)| share / before).sum::<usize>();
    for (rank, (share, wanted)) in shares.into_iter().enumerate() {
        *wanted = share / before + usize::from(rank < left_over);
    }
}

/// Where proportion would cost too many available pods, keeps them in place of ones that are not.
fn keep_available(fewest: usize, sizes: &[Size], next: &mut [usize]) {
    let sum = |part: fn(usize, usize) -> usize| -> usize {
        next.iter().zip(sizes).map(|(wanted, size)| part(*wanted, size.available)).sum()
    };
    let lacking = fewest.saturating_sub(sum(usize::min));
    let mut to_keep = lacking.min(sum(|wanted, available| available.saturating_sub(wanted)));
    let mut to_cut = to_keep;
    for (wanted, size) in next.iter_mut().zip(sizes) {
        let (kept, cut) =
            (to_keep.min(size.available.saturating_sub(*wanted)), to_cut.min(wanted.saturating_sub(size.available)));
        (*wanted, to_keep, to_cut) = (*wanted + kept - cut, to_keep - kept, to_cut - cut);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// Each set is its wanted and its available pods.
    fn sized(spec: Value, sets: &[(usize, usize)], is_rescaled: bool) -> Vec<usize> {
        let sizes = Vec::from_iter(sets.iter().map(|&(wanted, available)| Size { wanted, available, terminating: 0 }));
        let sets = Sets { sizes: &sizes, has_current: true, leaving: 0, is_rescaled };
        next(&serde_json::from_str(&spec.to_string()).unwrap(), &sets)
    }

    fn rolling(replicas: usize, surge: impl Into<Value>, unavailable: impl Into<Value>) -> Value {
        let bounds = json!({"maxSurge": surge.into(), "maxUnavailable": unavailable.into()});
        json!({"replicas": replicas, "strategy": {"rollingUpdate": bounds}})
    }

    #[test]
    fn a_rollout_goes_as_far_as_its_bounds_allow() {
        assert_eq!(sized(rolling(10, "25%", "25%"), &[(10, 10), (0, 0)], false), [8, 3]);
        assert_eq!(sized(rolling(10, "25%", "25%"), &[(8, 8), (5, 0)], false), [8, 5]);
        assert_eq!(sized(rolling(3, 0, "10%"), &[(3, 3), (0, 0)], false), [2, 0]);
        assert_eq!(sized(rolling(10, 3, 2), &[(8, 8), (5, 0), (0, 0)], false), [8, 0, 0]);
    }

    #[test]
    fn scaling_in_mid_rollout_is_proportional_unless_that_costs_availability() {
        assert_eq!(sized(rolling(15, 3, 2), &[(8, 8), (5, 0)], true), [11, 7]);
        assert_eq!(sized(rolling(0, 3, 2), &[(8, 8), (5, 0)], true), [0, 0]);
        assert_eq!(sized(rolling(4, 1, 0), &[(5, 5), (6, 0)], true), [4, 1]);
    }

    #[test]
    fn recreating_waits_for_terminating_pods() {
        let spec = Spec { replicas: 3, ..Spec::default() };
        for (terminating, expected) in [(1, [0, 0]), (0, [0, 3])] {
            let sizes = [Size { terminating, ..Size::default() }, Size::default()];
            assert_eq!(
                next(&spec, &Sets { sizes: &sizes, has_current: true, leaving: 0, is_rescaled: false }),
                expected
            );
        }
    }
}
