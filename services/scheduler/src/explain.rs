//! `SchedulerService`. Reasons are worked out when they are asked for, so they are never stale and take no memory.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use muster_control::Store;
use muster_objects::placement::CORDON_TAINT;
use muster_objects::well_known::{DEFAULT_NAMESPACE, NOT_READY_TAINT, PODS, UNREACHABLE_TAINT};
use muster_objects::{ApiError, Key, Reason};
use muster_proto::v1::scheduler_service_server::SchedulerService;
use muster_proto::v1::{ExplainRequest, ExplainResponse, NodeRefusal, NodeVerdict, Target};
use muster_rpc::Identity;
use muster_rpc::status::to_status;
use tonic::{Request, Response, Status};

use crate::cluster::Cluster;
use crate::filters::{Trial, verdict};
use crate::outlook::Outlook;
use crate::planner::Planner;
use crate::refusal::Refusal;

/// With these, an answer of ordinary names fits one message.
const MAX_NODES: usize = 5000;
const MAX_REFUSALS: usize = 10_000;
const MAX_NEAREST_REFUSALS: usize = 100;

pub fn lock<T>(shared: &Mutex<T>) -> MutexGuard<'_, T> {
    shared.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The planner of the current term, while there is one.
pub type Leader = Arc<Mutex<Weak<Mutex<Planner>>>>;

pub struct Api {
    pub store: Store,
    pub leader: Leader,
}

#[tonic::async_trait]
impl SchedulerService for Api {
    async fn explain(&self, request: Request<ExplainRequest>) -> Result<Response<ExplainResponse>, Status> {
        let (caller, ExplainRequest { namespace, name }) = (Identity::of(&request)?, request.into_inner());
        if name.is_empty() {
            return Err(to_status(ApiError::bad_request("name is required")));
        }
        let key = Key::new(if namespace.is_empty() { DEFAULT_NAMESPACE } else { &namespace }, &name);
        let target = Target::new(PODS, &key.namespace, &name);
        self.store.authorize(caller, "get", target, "").await.map_err(to_status)?;
        let planner = lock(&self.leader).upgrade();
        let planner = planner.ok_or_else(|| to_status(ApiError::unavailable("this scheduler is not the leader")))?;
        let not_waiting = || ApiError::new(Reason::NotFound, format_args!("the pod {key} is not waiting for a node"));
        lock(&planner).explain(&key).map(Response::new).ok_or_else(|| to_status(not_waiting()))
    }
}

/// The verdict on a pod that no node could help.
pub fn held_back(cluster: &Cluster, why: &str) -> String {
    format!("0/{} nodes are available: {why}.", cluster.hosts().node_count())
}

pub fn explain(outlook: &Outlook) -> ExplainResponse {
    let mut trials = Vec::from_iter(outlook.cluster.hosts().iter().filter_map(|host| Trial::new(outlook, host)));
    trials.sort_by_key(|trial| &trial.host.name);
    let refusal = |it: Refusal| NodeRefusal { reason: it.reason().into(), detail: it.detail(), remedy: it.remedy() };
    let each = MAX_REFUSALS / trials.len().clamp(1, MAX_NODES);
    let distance = |trial: &&Trial| distinct_refusals(trial).into_iter().map(Refusal::distance).sum::<i128>();
    let nearest = trials.iter().take(MAX_NODES).min_by_key(distance).filter(|trial| !trial.fits());
    let nearest_node = nearest.map(|trial| trial.host.name.to_string()).unwrap_or_default();
    let node = |trial: &Trial| {
        // Its remedies are of use only together.
        let shown = if *trial.host.name == *nearest_node { MAX_NEAREST_REFUSALS.max(each) } else { each };
        let refusals = distinct_refusals(trial).into_iter().take(shown).map(refusal).collect();
        NodeVerdict { node: trial.host.name.to_string(), refusals }
    };
    let nodes = trials.iter().take(MAX_NODES).map(node).collect();
    let summary = match trials.iter().filter(|trial| trial.fits()).count() {
        0 => verdict(outlook),
        fitting => format!("{fitting}/{} nodes are available.", trials.len()),
    };
    let nominated_node = outlook.demand.nominated.as_deref().unwrap_or_default().into();
    ExplainResponse { summary, nodes, nominated_node, nearest_node }
}

/// Without the taints that only repeat a cordon, or that the node is not Ready.
fn distinct_refusals<'a>(trial: &Trial<'a>) -> Vec<Refusal<'a>> {
    let mut all = trial.refusals();
    let is_cordoned = all.iter().any(|refusal| matches!(refusal, Refusal::Cordoned));
    let is_down = all.iter().any(|refusal| matches!(refusal, Refusal::NotReady));
    all.retain(|refusal| match refusal {
        Refusal::Tainted(taint) if *taint.key == *CORDON_TAINT => !is_cordoned,
        Refusal::Tainted(taint) if [NOT_READY_TAINT, UNREACHABLE_TAINT].contains(&&*taint.key) => !is_down,
        _ => true,
    });
    all
}
