//! A ReplicationController as stored JSON and as a typed message.

use std::collections::BTreeMap;

use jiff::Timestamp;
use muster_objects::{ApiError, Condition};
use muster_proto::v1::{self, Object};
use serde::{Deserialize, Serialize};

use crate::set::REPLICA_FAILURE;

type Map = BTreeMap<String, String>;

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct Document {
    metadata: Metadata,
    spec: Spec,
    #[serde(skip_serializing)]
    status: Status,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    #[serde(skip_serializing_if = "String::is_empty")]
    name: String,
    #[serde(skip_serializing_if = "Map::is_empty")]
    labels: Map,
    #[serde(skip_serializing)]
    namespace: String,
    #[serde(skip_serializing)]
    uid: String,
    #[serde(skip_serializing)]
    generation: i64,
    #[serde(skip_serializing)]
    creation_timestamp: Option<Timestamp>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct Spec {
    #[serde(skip_serializing_if = "Option::is_none")]
    replicas: Option<i32>,
    #[serde(skip_serializing_if = "Map::is_empty")]
    selector: Map,
    #[serde(skip_serializing_if = "Option::is_none")]
    template: Option<Template>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct Template {
    metadata: Metadata,
    spec: PodSpec,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct PodSpec {
    containers: Vec<Container>,
    #[serde(skip_serializing_if = "Map::is_empty")]
    node_selector: Map,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct Container {
    name: String,
    image: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    command: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    args: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    env: Vec<Variable>,
    resources: Resources,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct Variable {
    name: String,
    value: String,
    #[serde(skip_serializing)]
    value_from: Option<serde::de::IgnoredAny>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct Resources {
    #[serde(skip_serializing_if = "Map::is_empty")]
    requests: Map,
    #[serde(skip_serializing_if = "Map::is_empty")]
    limits: Map,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    replicas: i32,
    ready_replicas: i32,
    available_replicas: i32,
    observed_generation: i64,
    conditions: Vec<Condition>,
}

/// The object to create. The namespace travels beside it, and output-only fields are left out.
pub fn to_json(controller: v1::ReplicationController) -> Result<Vec<u8>, ApiError> {
    let template = controller.template.map(|template| Template {
        metadata: Metadata { labels: template.labels, ..Metadata::default() },
        spec: PodSpec {
            containers: template.containers.into_iter().map(Container::from).collect(),
            node_selector: template.node_selector,
        },
    });
    let document = Document {
        metadata: Metadata { name: controller.name, labels: controller.labels, ..Metadata::default() },
        spec: Spec { replicas: controller.replicas, selector: controller.selector, template },
        status: Status::default(),
    };
    serde_json::to_vec(&document).map_err(ApiError::internal)
}

pub fn from_stored(object: Option<Object>) -> Result<v1::ReplicationController, ApiError> {
    let object = object.ok_or_else(|| ApiError::internal("the store's answer has no object"))?;
    let Document { metadata, spec, status } = serde_json::from_slice(&object.json)
        .map_err(|error| ApiError::internal(format_args!("cannot read the stored controller: {error}")))?;
    let failure = Condition::find(&status.conditions, REPLICA_FAILURE).filter(|failure| failure.is_true());
    Ok(v1::ReplicationController {
        namespace: metadata.namespace,
        name: metadata.name,
        labels: metadata.labels,
        replicas: spec.replicas,
        selector: spec.selector,
        template: spec.template.map(|Template { metadata, spec }| v1::PodTemplate {
            labels: metadata.labels,
            containers: spec.containers.into_iter().map(v1::Container::from).collect(),
            node_selector: spec.node_selector,
        }),
        status: Some(v1::ReplicationControllerStatus {
            replicas: status.replicas,
            ready_replicas: status.ready_replicas,
            available_replicas: status.available_replicas,
            observed_generation: status.observed_generation,
            failure: failure.map(|failure| failure.message.clone()).unwrap_or_default(),
        }),
        uid: metadata.uid,
        resource_version: object.resource_version,
        generation: metadata.generation,
        create_time: metadata
            .creation_timestamp
            .map(|time| prost_types::Timestamp { seconds: time.as_second(), nanos: 0 }),
    })
}

impl From<v1::Container> for Container {
    fn from(v1::Container { name, image, command, args, env, requests, limits }: v1::Container) -> Self {
        let env = env.into_iter().map(|(name, value)| Variable { name, value, value_from: None }).collect();
        Self { name, image, command, args, env, resources: Resources { requests, limits } }
    }
}

impl From<Container> for v1::Container {
    fn from(Container { name, image, command, args, env, resources }: Container) -> Self {
        let env =
            env.into_iter().filter(|each| each.value_from.is_none()).map(|each| (each.name, each.value)).collect();
        Self { name, image, command, args, env, requests: resources.requests, limits: resources.limits }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_survives_the_trip_through_json() {
        let map = |value: &str| Map::from([("key".to_owned(), value.to_owned())]);
        let container = v1::Container {
            name: "main".into(),
            image: "nginx".into(),
            command: vec!["a".into()],
            args: vec!["b".into()],
            env: map("env"),
            requests: map("1"),
            limits: map("2"),
        };
        let controller = v1::ReplicationController {
            name: "web".into(),
            labels: map("own"),
            replicas: Some(0),
            selector: map("selected"),
            template: Some(v1::PodTemplate {
                labels: map("pod"),
                containers: vec![container],
                node_selector: map("node"),
            }),
            status: Some(v1::ReplicationControllerStatus::default()),
            ..Default::default()
        };
        let stored = Object { json: to_json(controller.clone()).unwrap().into(), resource_version: 0 };
        assert_eq!(from_stored(Some(stored)), Ok(controller));
    }

    #[test]
    fn what_is_unset_is_left_to_the_defaults_of_the_store() {
        let controller = v1::ReplicationController { name: "web".into(), uid: "mine".into(), ..Default::default() };
        assert_eq!(to_json(controller).unwrap(), br#"{"metadata":{"name":"web"},"spec":{}}"#);
    }
}
