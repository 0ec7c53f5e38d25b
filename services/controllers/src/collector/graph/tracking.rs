//! Frees the pods that a Job's finalizer holds once no Job will count them. It is done here because the Job controller
//! stops with the last Job.

use muster_control::writes;
use muster_objects::well_known::{JOB_TRACKING_FINALIZER, JOBS, PODS};
use muster_proto::v1::Write;
use serde_json::json;

use super::{Fate, Graph, KindId, Object, ObjectId};

fn is_tracked(object: &Object) -> bool {
    object.finalizers.iter().any(|name| &**name == JOB_TRACKING_FINALIZER)
}

/// Whether a change can call for [`Graph::end_tracking`], or shows that it is done.
pub fn is_concerned(old: Option<&Object>, new: Option<&Object>) -> bool {
    let [old, new] = [old, new].map(|it| it.filter(|it| is_tracked(it)).map(|it| (&it.uid, &it.owners)));
    old != new
}

impl Graph {
    pub(super) fn end_tracking(&mut self, id: &ObjectId, pod: &Object) -> Option<Write> {
        if !is_tracked(pod) || self.resource(id.0) != Some(PODS) {
            return None;
        }
        let mut jobs = pod.owners.iter().filter(|owner| Some(owner.kind) == KindId::of(JOBS));
        jobs.all(|job| matches!(self.fate(job, id, pod), Fate::Gone | Fate::Ending(_))).then(|| {
            let finalizers = Vec::from_iter(pod.finalizers.iter().filter(|name| ***name != *JOB_TRACKING_FINALIZER));
            let patch = json!({"metadata": {"resourceVersion": pod.version.to_string(), "finalizers": finalizers}});
            writes::merge_patch(self.target(id), &patch)
        })
    }
}
