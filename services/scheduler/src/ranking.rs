//! The choice among the nodes that a pod fits.

use std::cmp::Reverse;

use crate::filters::Trial;
use crate::hosts::Host;
use crate::outlook::{Outlook, Pull};

/// The most nodes compared for a pod without preferences, the least loaded first, not counting discouraged ones. It
/// matters only to a large family, and keeps its pods from each costing a look at every node.
const MAX_COMPARED: usize = 256;
/// What the best node gets for each kind of preference. The worst gets nothing.
const FULL_MARKS: i128 = 1_000_000;

/// By node affinity, by pod affinity and by spread. Higher is better, and `None` is for a node without a spread's label.
type Scores = [Option<i64>; 3];

struct Candidate<'a> {
    host: &'a Host,
    /// The untolerated `PreferNoSchedule` taints, and one more for a node that is not ready.
    discouraged: usize,
    scores: Scores,
    /// Pods of the same family on the node, and in its zone.
    siblings: (usize, usize),
}

/// The nominated node if the pod fits there. Otherwise the least discouraged, then the best liked, then the one with
/// the fewest of the family on it and then in its zone, then the least loaded.
pub fn choose<'a>(outlook: &'a Outlook<'a>) -> Option<&'a Host> {
    let demand = outlook.demand;
    let fitting = |host| Trial::new(outlook, host).filter(Trial::fits);
    if let Some(trial) = demand.nominated.as_ref().and_then(|name| fitting(outlook.cluster.hosts().get(name)?)) {
        return Some(trial.host);
    }
    let is_indifferent = outlook.pulls.is_empty()
        && outlook.crowds.is_empty()
        && demand.nodes.affinity.node_affinity.preferred.is_empty();
    let (family, families) = (demand.profile.family, outlook.cluster.families());
    let (on_a_node, in_a_zone) = families.fewest(family, outlook.cluster.hosts().node_count());
    // A pod with spread rules of its own has said what it thinks of zones.
    let minds_zones = demand.profile.rules.iter().all(|rule| rule.term.scope.is_none());
    let best = (0, ideal(outlook), (on_a_node, if minds_zones { in_a_zone } else { 0 }));
    let (mut candidates, mut welcoming) = (Vec::new(), 0);
    for trial in outlook.hosts().filter_map(fitting) {
        let in_zone = if minds_zones { families.siblings_in_zone(family, trial.node) } else { 0 };
        let candidate = Candidate {
            host: trial.host,
            discouraged: demand.nodes.untolerated(&trial.node.traits).count() + usize::from(!trial.node.ready),
            scores: scores(outlook, &trial),
            siblings: (trial.host.siblings(family), in_zone),
        };
        if (candidate.discouraged, candidate.scores, candidate.siblings) == best {
            return Some(trial.host);
        }
        welcoming += usize::from(candidate.discouraged == 0);
        candidates.push(candidate);
        if is_indifferent && welcoming == MAX_COMPARED {
            break;
        }
    }
    let ranges = [0, 1, 2].map(|kind| {
        let all = || candidates.iter().filter_map(|candidate| candidate.scores[kind]).map(i128::from);
        (all().min().unwrap_or(0), all().max().unwrap_or(0))
    });
    let marks = |scores: Scores| -> i128 {
        let mark = |(score, (worst, best)): (Option<i64>, (i128, i128))| {
            score.map_or(-1, |score| (i128::from(score) - worst) * FULL_MARKS / (best - worst).max(1))
        };
        if is_indifferent { 0 } else { scores.into_iter().zip(ranges).map(mark).sum() }
    };
    candidates.iter().min_by_key(|it| (it.discouraged, Reverse(marks(it.scores)), it.siblings)).map(|best| best.host)
}

fn scores(outlook: &Outlook, trial: &Trial) -> Scores {
    let node = &trial.node.traits;
    let pulls = outlook.pulls.iter().filter_map(|it| Some(outlook.count(it.term, it.tally, node)? * it.weight));
    let crowds = outlook.crowds.iter().map(|it| Some(-outlook.count(it.term, it.tally, node)?));
    [Some(outlook.demand.nodes.liking(node)), Some(pulls.sum()), crowds.sum()]
}

/// What no node can beat, so that the search may stop at one that has it.
fn ideal(outlook: &Outlook) -> Scores {
    let demand = outlook.demand;
    let weights = demand.nodes.affinity.node_affinity.preferred.iter().map(|it| i64::from(it.weight));
    let pulls = outlook.pulls.iter().map(|Pull { term, tally, weight }| {
        let elsewhere = (!outlook.cluster.census().is_everywhere(term, tally, demand.is_spare)).then_some(0);
        tally.counts(demand.is_spare).map(|count| count * weight).chain(elsewhere).max().unwrap_or(0)
    });
    [Some(weights.sum()), Some(pulls.sum()), Some(outlook.crowds.iter().map(|crowd| -crowd.least).sum())]
}
