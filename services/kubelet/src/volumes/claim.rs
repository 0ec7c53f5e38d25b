//! Where a claim's volume is on this node. It does no I/O.

use k8s_openapi::api::core::v1::{HostPathVolumeSource, Pod};
use muster_objects::names::check_dns_subdomain;
use muster_objects::placement::{NodeSelector, NodeTraits};
use muster_objects::storage::LOCAL_PATH_PROVISIONER;
use serde::Deserialize;

use crate::pod::spec::PodExt;
use crate::supplies::Stock;
use crate::supplies::views::Volume;

#[derive(Debug, PartialEq)]
pub enum Backing {
    HostPath(HostPathVolumeSource),
    Local { path: String },
    LocalPath { name: String, is_retained: bool, is_read_only: bool },
}

/// `is_ephemeral` says that the claim must have been made for this pod.
pub fn backing(pod: &Pod, name: &str, is_ephemeral: bool, stock: &Stock) -> Result<Backing, String> {
    let fault = |why: &str| format!("error processing PVC {}/{name}: {why}", pod.namespace());
    let claim = stock.claim(pod, name)?.ok_or_else(|| fault(&format!("persistentvolumeclaims {name:?} not found")))?;
    let mut owners = claim.metadata.owner_references.iter();
    if is_ephemeral && !owners.any(|owner| Some(&owner.uid) == pod.metadata.uid.as_ref()) {
        return Err(fault("it was not created for this pod (pod is not owner)"));
    }
    let name = &claim.spec.volume_name;
    let volume = if name.is_empty() { None } else { stock.volume(name).map_err(|why| fault(&why))? };
    let volume = volume.filter(|volume| volume.spec.claim_ref.uid == claim.metadata.uid);
    let volume = volume.ok_or_else(|| fault("PVC is not bound"))?;
    if !is_here(pod, volume, stock)? {
        return Err(format!("NodeAffinity check failed for volume {name:?}: no matching NodeSelectorTerms"));
    }
    let spec = &volume.spec;
    match (&spec.host_path, &spec.local, &spec.csi) {
        _ if spec.volume_mode == "Block" => Err(fault("block volumes are not supported")),
        (Some(source), ..) => Ok(Backing::HostPath(source.clone())),
        (_, Some(local), _) => Ok(Backing::Local { path: local.path.clone() }),
        (.., Some(csi)) if csi.driver == LOCAL_PATH_PROVISIONER => {
            // The folder lasts as long as the volume of its name.
            if csi.volume_handle != *name || check_dns_subdomain(name).is_err() {
                return Err(fault(&format!("the volumeHandle of {name:?} must be the volume's own name")));
            }
            Ok(Backing::LocalPath {
                name: name.clone(),
                is_retained: volume.is_retained(),
                is_read_only: csi.read_only,
            })
        }
        _ => Err(fault(&format!("{name:?} is not a hostPath, local or local-path volume"))),
    }
}

/// A pod that names its node has not been through the scheduler, and would otherwise get some other folder.
fn is_here(pod: &Pod, volume: &Volume, stock: &Stock) -> Result<bool, String> {
    let required = &volume.spec.node_affinity["required"];
    if required.is_null() {
        return Ok(true);
    }
    let node = serde_json::to_value(stock.node(pod)?).and_then(NodeTraits::deserialize);
    Ok(matches!((NodeSelector::deserialize(required), node), (Ok(required), Ok(node)) if required.matches(&node)))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::supplies::need::{Named, Need};
    use crate::testing::pod_with;

    fn find(mut spec: Value, claim_uid: &str, is_ephemeral: bool) -> Result<Backing, String> {
        let pod = pod_with(json!({"nodeName": "n"}));
        spec["claimRef"] = json!({"uid": "c1"});
        let claim = json!({"metadata": {"uid": claim_uid}, "spec": {"volumeName": "pv"}});
        let stock = Stock::default()
            .with(Need::Claim(Named::beside(&pod, "data")), json!({"data": claim}))
            .with(Need::Volume("pv".into()), json!({"pv": {"spec": spec}}))
            .with(Need::node(&pod), json!({"n": {"metadata": {"name": "n", "labels": {"disk": "ssd"}}}}));
        backing(&pod, "data", is_ephemeral, &stock)
    }

    #[test]
    fn only_a_volume_that_is_this_claims_and_on_this_node_is_used() {
        let local = |disk| {
            let terms = json!([{"matchExpressions": [{"key": "disk", "operator": "In", "values": [disk]}]}]);
            json!({"local": {"path": "/mnt"}, "nodeAffinity": {"required": {"nodeSelectorTerms": terms}}})
        };
        let csi = |driver, handle| json!({"csi": {"driver": driver, "volumeHandle": handle}});
        assert_eq!(find(local("ssd"), "c1", false), Ok(Backing::Local { path: "/mnt".into() }));
        let refusals = [
            (find(local("hdd"), "c1", false), "NodeAffinity check failed"),
            (find(local("ssd"), "a later claim", false), "PVC is not bound"),
            (find(local("ssd"), "c1", true), "pod is not owner"),
            (find(csi(LOCAL_PATH_PROVISIONER, "../other"), "c1", false), "the volumeHandle of"),
            (find(csi("ebs", "pv"), "c1", false), "is not a hostPath, local or local-path volume"),
        ];
        for (found, why) in refusals {
            assert!(found.as_ref().is_err_and(|error| error.contains(why)), "{found:?}");
        }
    }
}
