//! What the rest of the kubelet does to pods for the node's sake.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Container, Pod};
use muster_control::{Severity, Subject};
use muster_objects::Key;

use super::Agent;
use super::worker::Worker;
use crate::machine::thresholds::Pressure;
use crate::pod::admission::EVICTED;
use crate::pod::plan::Bar;
use crate::pod::spec::{PodExt, Role};
use crate::runtime::{Fault, Grant, Uid};
use crate::support::{after, lock};

/// Kubernetes' reason for devices that cannot be had.
const NO_DEVICES: &str = "UnexpectedAdmissionError";

impl Agent {
    /// Stops a pod for good. Asking again can only shorten its grace.
    pub fn evict(self: &Arc<Self>, uid: &Uid, message: String, grace: Duration) {
        let bar = Bar::Rejected { reason: EVICTED.into(), message };
        lock(&self.roster).evict(uid, bar, after(Timestamp::now(), grace));
        self.wake_pod(uid.clone());
    }

    pub fn set_pressures(&self, pressures: &BTreeSet<Pressure>) {
        lock(&self.roster).set_pressures(pressures.clone());
        self.machine.set_pressures(pressures.clone());
    }

    /// The node's name stands for its UID, as `kubectl describe` expects of a kubelet's events.
    pub fn node_event(&self, severity: Severity, reason: &'static str, message: String) {
        let name = &self.machine.name;
        self.event(&Subject::new("Node", &Key::cluster_wide(name), name), "", severity, reason, message);
    }

    /// An image without the note is never collected.
    pub(super) fn note_pulled(self: &Arc<Self>, image: &str) {
        let (agent, image) = (self.clone(), image.to_owned());
        tokio::spawn(async move {
            if let Some(store) = agent.runtime.image_store()
                && let Err(error) = store.note_pulled(&image).await
            {
                tracing::warn!(image, error = format!("{error:#}"), "cannot note that an image was pulled");
            }
        });
    }
}

impl Worker {
    pub async fn devices(&self, pod: &Pod, container: &Container) -> Result<Grant, Fault> {
        let Some(devices) = self.agent.devices.get() else { return Ok(Grant::default()) };
        let ends_first = pod.containers().any(|(role, each)| role == Role::Init && each.name == container.name);
        let may_run = |uid: &Uid| lock(&self.agent.roster).may_run(uid);
        Box::pin(devices.allocate(&self.uid, container, ends_first, may_run)).await.map_err(|error| {
            let fault = Fault::new(NO_DEVICES, format_args!("Allocate failed due to {error:#}"));
            self.event(&container.name, Severity::Warning, NO_DEVICES, format_args!("{}", fault.message));
            fault
        })
    }
}
