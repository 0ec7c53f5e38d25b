//! Turns a manifest into a static pod, with the defaults and checks that the store would apply.

use anyhow::{Context, Result, anyhow, ensure};
use muster_objects::pod::{MIRROR_ANNOTATION, SOURCE_ANNOTATION};
use muster_objects::well_known::PODS;
use muster_objects::{Cause, Key};
use muster_schema::Schema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::runtime::Uid;
use crate::support::digest;

const HASH_ANNOTATION: &str = "kubernetes.io/config.hash";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Channel {
    File,
    Http,
}

#[derive(Debug)]
pub struct StaticPod {
    pub key: Key,
    /// It follows from the manifest, so a changed one is another pod.
    pub uid: Uid,
    pub given: Value,
    /// The store gives it defaults of its own, such as the priority of its class.
    mirror: Value,
    /// As the node runs it.
    pub complete: Value,
}

/// The pods in YAML or JSON documents, each a Pod or a list of them. Faults call the content `name`.
pub fn read(name: &str, content: &[u8], channel: Channel, node: &str) -> Result<Vec<StaticPod>> {
    let manifests = muster_client::parse_manifests(name, content)?.into_iter();
    manifests.map(|manifest| StaticPod::new(manifest.object, channel, node).context(manifest.origin)).collect()
}

impl StaticPod {
    pub fn new(given: Value, channel: Channel, node: &str) -> Result<Self> {
        ensure!(given["apiVersion"] == "v1" && given["kind"] == "Pod", "it is a {}, not a v1 Pod", given["kind"]);
        let (kind, schema) =
            muster_kinds::by_resource(PODS).zip(Schema::of("v1", "Pod")).context("pods are unknown")?;
        let mut pod = given.clone();
        schema.conform(&mut pod, "").map_err(listed)?;
        let uid = format!("{:016x}", digest(json!([node, channel, given]).to_string().as_bytes()));
        let own = &pod["metadata"];
        let name = format!("{}-{node}", own["name"].as_str().unwrap_or_default());
        let key = Key::new(own["namespace"].as_str().unwrap_or("default"), &name);
        let mut annotations = own["annotations"].as_object().cloned().unwrap_or_default();
        for (name, value) in
            [(MIRROR_ANNOTATION, json!(uid)), (HASH_ANNOTATION, json!(uid)), (SOURCE_ANNOTATION, json!(channel))]
        {
            annotations.insert(name.into(), value);
        }
        let metadata =
            json!({"name": name, "namespace": key.namespace, "labels": own["labels"], "annotations": annotations});
        let mut spec = pod["spec"].as_object().cloned().unwrap_or_default();
        spec.insert("nodeName".into(), node.into());
        // No taint can stop it, so none should evict its mirror.
        if let Value::Array(tolerations) = spec.entry("tolerations").or_insert(json!([])) {
            tolerations.push(json!({"operator": "Exists", "effect": "NoExecute"}));
        }
        let mirror = json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec});
        let mut complete = mirror.clone();
        schema.conform(&mut complete, "").map_err(listed)?;
        kind.prepare_create(&mut complete).map_err(listed)?;
        complete["metadata"]["uid"] = json!(uid);
        Ok(Self { key, uid: uid.into(), given, mirror, complete })
    }

    pub fn mirror(&self, node: &str, node_uid: &str) -> Value {
        let mut mirror = self.mirror.clone();
        mirror["metadata"]["ownerReferences"] =
            json!([{"apiVersion": "v1", "kind": "Node", "name": node, "uid": node_uid, "controller": true}]);
        mirror
    }
}

fn listed(causes: Vec<Cause>) -> anyhow::Error {
    let causes: Vec<_> = causes.iter().map(|cause| format!("{}: {}", cause.field, cause.message)).collect();
    anyhow!(causes.join(", "))
}

#[cfg(test)]
pub mod tests {
    use super::*;

    const WEB: &str =
        "{apiVersion: v1, kind: Pod, metadata: {name: web}, spec: {containers: [{name: a, image: 'app:1'}]}}";

    pub fn web(image: &str) -> StaticPod {
        read("web.yaml", WEB.replace("app:1", image).as_bytes(), Channel::File, "n").unwrap().remove(0)
    }

    #[test]
    fn a_pod_is_named_for_its_node_and_its_uid_follows_from_its_content() {
        let pod = web("app:1");
        assert_eq!(
            (&pod.key, &pod.complete["spec"]["restartPolicy"]),
            (&Key::new("default", "web-n"), &json!("Always"))
        );
        // Another value would restart every static pod at an upgrade.
        assert_eq!(&*pod.uid, "bee6f3c00ffcc838");
        assert_ne!(pod.uid, web("app:2").uid);
    }

    #[test]
    fn a_fault_names_its_file_and_cause() {
        let faults = [
            ("image:", "imag:", "imag: unknown field"),
            ("kind: Pod", "kind: Gadget", "not a v1 Pod"),
            ("name: a,", "name: A,", "spec.containers[0].name"),
            ("name: a,", "name: a, envFrom: [{secretRef: {name: s}}],", "may not refer to other objects"),
            ("{name: web}", "7", "metadata.name"),
            ("}}", "", ""),
        ];
        for (good, bad, why) in faults {
            let fault = read("web.yaml", WEB.replace(good, bad).as_bytes(), Channel::File, "n").unwrap_err();
            let fault = format!("{fault:#}");
            assert!(fault.starts_with("web.yaml:") && fault.contains(why), "{fault}");
        }
    }
}
