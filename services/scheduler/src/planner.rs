//! Follows the cluster, and decides the next batch of placements, preemptions and verdicts. It does no I/O.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use muster_control::Change;
use muster_objects::{Key, Labels};
use muster_proto::MAX_BATCH_WRITES;
use muster_proto::v1::ExplainResponse;
use serde::Deserialize;

use crate::cluster::Cluster;
use crate::decision::{Decision, Step};
use crate::explain::{explain, held_back};
use crate::news::News;
use crate::node::Node;
use crate::outlook::Outlook;
use crate::pod::{Claim, Demand, Pending, Pod, Profile};
use crate::preemption::{Budget, Disruptions, Preemption};
use crate::queue::Queue;
use crate::volumes::{Need, Place, Progress, Storage, StorageClass, Volume, VolumeClaim};
use crate::{filters, ranking};

/// A change to a node may change why every parked pod waits, even if it helps none. Their verdicts are brought up to
/// date no more often than this, and a little less often for each pod, so that it takes at most 100 writes a second.
const REVIEW_PAUSE: Duration = Duration::from_secs(1);
const REVIEW_PAUSE_A_POD: Duration = Duration::from_millis(10);
/// Between two batches. It only has to let the watches have a turn.
const BREATHER: Duration = Duration::from_micros(1);

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Namespace {
    metadata: Labelled,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
struct Labelled {
    labels: Labels,
}

enum Choice {
    Place {
        node: Arc<str>,
        /// What must be written before the pod is bound.
        preparations: Vec<Step>,
        /// Whether it is promised a volume that exists. The next pod must see that, so the batch ends here.
        takes_a_volume: bool,
    },
    Wait(Arc<str>, Option<Preemption>),
}

#[derive(Default)]
pub struct Planner {
    cluster: Cluster,
    storage: Storage,
    disruptions: Disruptions,
    queue: Queue,
    /// Binds that the mirror has not shown yet. They take their room already.
    assumed: HashMap<Key, (Arc<Pending>, Claim)>,
    /// Assumed pods that are bound only once their claims allow.
    unbound: BTreeSet<Key>,
    is_unbound_due: bool,
    nominations: HashMap<Key, (Arc<str>, Arc<Profile>)>,
    /// Gathered only while pods are parked.
    news: News,
    needs_review: bool,
    reviewed_at: Timestamp,
    /// Verdicts by demand, which hold while the cluster is at that revision.
    verdicts: (u64, HashMap<Arc<Demand>, Arc<str>>),
}

impl Planner {
    pub fn has_work(&self) -> bool {
        self.has_urgent_work() || self.needs_review
    }

    pub fn node_changed(&mut self, Change { key, old, new }: Change<Node>) {
        if old != new {
            self.cluster.set_node(&key.name, new);
            self.cluster.tidy();
            self.note(|news| {
                news.improved.insert(key.name);
                news.has_new_topology = true;
            });
            self.is_unbound_due = true;
            self.needs_review |= self.queue.parked_count() > 0;
        }
    }

    pub fn namespace_changed(&mut self, Change { key, old, new }: Change<Namespace>) {
        if old != new {
            self.cluster.set_namespace(&key.name, new.map(|namespace| namespace.metadata.labels.clone()));
            self.note(|news| news.has_new_topology = true);
        }
    }

    pub fn claim_changed(&mut self, change: Change<VolumeClaim>) {
        self.storage_changed(change, |storage| &mut storage.claims);
    }

    pub fn volume_changed(&mut self, change: Change<Volume>) {
        self.storage_changed(change, |storage| &mut storage.volumes);
    }

    pub fn class_changed(&mut self, change: Change<StorageClass>) {
        self.storage_changed(change, |storage| &mut storage.classes);
    }

    pub fn budget_changed(&mut self, Change { key, new, .. }: Change<Budget>) {
        match new {
            Some(budget) => self.disruptions.budgets.insert(key, budget),
            None => self.disruptions.budgets.remove(&key),
        };
    }

    pub fn pod_changed(&mut self, Change { key, old, new }: Change<Pod>) {
        if let Some(Pod::Pending(pod)) = new.as_deref()
            && let Some((assumed, _)) = self.assumed.get_mut(&key).filter(|(assumed, _)| assumed.uid == pod.uid)
        {
            *assumed = pod.clone();
            return;
        }
        let assumed = self.assumed.remove(&key);
        self.unbound.remove(&key);
        let before = assumed.as_ref().map(|(_, claim)| claim).or(old.as_deref().and_then(Pod::claim));
        let after = new.as_deref().and_then(Pod::claim);
        if before != after {
            before.into_iter().for_each(|claim| self.give_back(&key, claim));
            after.into_iter().for_each(|claim| self.take(&key, claim));
            self.cluster.tidy();
        }
        match new.as_deref() {
            Some(Pod::Pending(pod)) => self.queue.put(&key, pod.clone()),
            _ => self.queue.remove(&key),
        }
        self.nominate_as_queued(&key);
    }

    /// The decisions to write, and when to ask for more even if nothing changes.
    pub fn plan(&mut self, now: Timestamp) -> (Vec<Decision>, Option<Duration>) {
        let mut decisions = self.bind_where_claims_allow();
        let news = std::mem::take(&mut self.news);
        if news != News::default() {
            self.queue.wake_where(|demand| news.may_help(demand, &self.cluster));
        }
        let review_in = self.review(now);
        self.disruptions.begin_batch();
        for _ in 0..MAX_BATCH_WRITES {
            let Some((key, pod)) = self.queue.first() else { break };
            let (steps, is_last) = match self.choose(&pod.demand) {
                Choice::Place { node, preparations, takes_a_volume } => {
                    (self.place(&key, &pod, node, preparations), takes_a_volume)
                }
                Choice::Wait(verdict, preemption) => (self.park(&key, &pod, verdict, preemption), false),
            };
            decisions.extend(steps.into_iter().map(|step| Decision { key: key.clone(), pod: pod.clone(), step }));
            if is_last {
                break;
            }
        }
        self.verdicts.1.clear();
        self.cluster.tidy();
        (decisions, if self.has_urgent_work() { Some(BREATHER) } else { review_in })
    }

    /// Undoes a decision that the store refused, so that the pod is tried again.
    pub fn refused(&mut self, key: &Key) {
        self.unbound.remove(key);
        match self.assumed.remove(key) {
            Some((pod, claim)) => {
                self.give_back(key, &claim);
                self.queue.put(key, pod);
            }
            None => self.queue.wake(key),
        }
        self.nominate_as_queued(key);
    }

    /// `None` unless the pod is waiting.
    pub fn explain(&mut self, key: &Key) -> Option<ExplainResponse> {
        let demand = self.queue.get(key)?.demand.clone();
        self.cluster.prepare(&demand);
        let explanation = match self.storage.needs(&demand.profile, self.cluster.hosts()) {
            Ok(needs) => explain(&Outlook::full(&self.cluster, &demand, needs)),
            Err(why) => ExplainResponse { summary: held_back(&self.cluster, &why), ..ExplainResponse::default() },
        };
        self.cluster.tidy();
        Some(explanation)
    }

    fn has_urgent_work(&self) -> bool {
        self.queue.has_active() || (self.is_unbound_due && !self.unbound.is_empty()) || self.news != News::default()
    }

    fn bind_where_claims_allow(&mut self) -> Vec<Decision> {
        let mut decisions = Vec::new();
        if !std::mem::take(&mut self.is_unbound_due) {
            return decisions;
        }
        for key in std::mem::take(&mut self.unbound) {
            let Some((pod, claim)) = self.assumed.get(&key) else { continue };
            let node = self.cluster.hosts().get(&claim.node).and_then(|host| host.node.as_ref());
            match node.map(|node| self.storage.progress(&claim.profile, &node.traits)) {
                Some(Progress::Ready) => {
                    decisions.push(Decision { key, pod: pod.clone(), step: Step::Bind(claim.node.clone()) })
                }
                Some(Progress::Awaited) => drop(self.unbound.insert(key)),
                Some(Progress::Failed) | None => self.refused(&key),
            }
        }
        decisions
    }

    fn choose(&mut self, demand: &Arc<Demand>) -> Choice {
        let (revision, verdicts) = &mut self.verdicts;
        if std::mem::replace(revision, self.cluster.revision()) != *revision {
            verdicts.clear();
        }
        if let Some(verdict) = verdicts.get(demand) {
            return Choice::Wait(verdict.clone(), None);
        }
        let needs = match self.storage.needs(&demand.profile, self.cluster.hosts()) {
            Ok(needs) => needs,
            Err(why) => return Choice::Wait(held_back(&self.cluster, &why).into(), None),
        };
        self.cluster.prepare(demand);
        let outlook = Outlook::full(&self.cluster, demand, needs);
        if let Some(node) = ranking::choose(&outlook).map(|host| &host.name) {
            let open = outlook.needs.iter().filter(|need| matches!(need.place, Place::New(_) | Place::OneOf(_)));
            let select = |need: &Need| Step::SelectNode {
                claim: need.claim.clone(),
                version: need.version.clone(),
                node: node.clone(),
            };
            let takes_a_volume = outlook.needs.iter().any(|need| matches!(need.place, Place::OneOf(_)));
            return Choice::Place { node: node.clone(), preparations: open.map(select).collect(), takes_a_volume };
        }
        let mut verdict = filters::verdict(&outlook);
        if demand.may_preempt && self.cluster.has_pods_below(demand) && self.cluster.hosts().node_count() > 0 {
            match self.disruptions.search(&outlook) {
                Ok(preemption) => return Choice::Wait(verdict.into(), Some(preemption)),
                Err(why) => verdict = format!("{verdict} preemption: {why}"),
            }
        }
        Choice::Wait(verdicts.entry(demand.clone()).or_insert(verdict.into()).clone(), None)
    }

    fn place(&mut self, key: &Key, pod: &Arc<Pending>, node: Arc<str>, preparations: Vec<Step>) -> Vec<Step> {
        let claim = pod.claim_on(node.clone());
        self.queue.remove(key);
        self.nominate_as_queued(key);
        self.take(key, &claim);
        self.assumed.insert(key.clone(), (pod.clone(), claim));
        if pod.demand.profile.volume_claims.is_empty() {
            return vec![Step::Bind(node)];
        }
        self.unbound.insert(key.clone());
        self.is_unbound_due = true;
        preparations
    }

    fn park(&mut self, key: &Key, pod: &Pending, verdict: Arc<str>, preemption: Option<Preemption>) -> Vec<Step> {
        let (nominated, victims) = preemption.map(|it| (it.node, it.victims)).unzip();
        if nominated != pod.demand.nominated {
            // It leaves its line, so that the next of the same demand may preempt too.
            let demand = Arc::new(Demand { nominated: nominated.clone(), ..Demand::clone(&pod.demand) });
            self.queue.put(key, Arc::new(Pending { demand, verdict: None, ..pod.clone() }));
        }
        self.queue.park(key);
        self.nominate_as_queued(key);
        let is_stored = pod.verdict.as_deref() == Some(&verdict) && pod.demand.nominated == nominated;
        let mut steps = Vec::from_iter((!is_stored).then_some(Step::Wait { verdict, nominated }));
        for (key, victim) in victims.into_iter().flatten() {
            self.disruptions.doom(&key, &victim);
            steps.push(Step::Preempt { key, victim });
        }
        steps
    }

    /// Wakes every parked pod if a review is due, or says when it will be.
    fn review(&mut self, now: Timestamp) -> Option<Duration> {
        if !self.needs_review {
            return None;
        }
        let pause = REVIEW_PAUSE + REVIEW_PAUSE_A_POD * u32::try_from(self.queue.parked_count()).unwrap_or(u32::MAX);
        let elapsed = now.duration_since(self.reviewed_at).unsigned_abs();
        if elapsed < pause {
            return Some(pause - elapsed);
        }
        (self.needs_review, self.reviewed_at) = (false, now);
        self.queue.wake_all();
        None
    }

    /// Holds room for a waiting pod on its nominated node, and nowhere else.
    fn nominate_as_queued(&mut self, key: &Key) {
        let demand = self.queue.get(key).map(|pod| &pod.demand);
        let nomination = demand.and_then(|demand| Some((demand.nominated.clone()?, demand.profile.clone())));
        if self.nominations.get(key) == nomination.as_ref() {
            return;
        }
        if let Some((node, pod)) = self.nominations.remove(key) {
            self.cluster.withdraw(&node, &pod);
            self.note(|news| news.improved.extend([node]));
        }
        if let Some((node, pod)) = nomination {
            self.cluster.nominate(&node, &pod);
            // Lower nominees that waited for this room must look elsewhere.
            self.note(|news| news.improved.extend([node.clone()]));
            self.nominations.insert(key.clone(), (node, pod));
        }
    }

    fn storage_changed<V: PartialEq>(
        &mut self,
        change: Change<V>,
        table: fn(&mut Storage) -> &mut HashMap<Key, Arc<V>>,
    ) {
        self.is_unbound_due = true;
        self.note(|news| news.has_new_storage |= change.old != change.new);
        match change.new {
            Some(view) => table(&mut self.storage).insert(change.key, view),
            None => table(&mut self.storage).remove(&change.key),
        };
    }

    fn take(&mut self, key: &Key, claim: &Claim) {
        self.cluster.add(key, claim);
        self.storage.add_user(&claim.profile);
        self.note(|news| news.arrival(claim));
    }

    fn give_back(&mut self, key: &Key, claim: &Claim) {
        self.cluster.remove(key, claim);
        self.storage.remove_user(&claim.profile);
        self.note(|news| news.departure(claim));
    }

    fn note(&mut self, record: impl FnOnce(&mut News)) {
        if self.queue.parked_count() > 0 {
            record(&mut self.news);
        }
    }
}

#[cfg(test)]
mod tests;
