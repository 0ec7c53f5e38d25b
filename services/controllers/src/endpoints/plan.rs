//! The writes that bring one Service's Endpoints, slices and status in line.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use muster_control::writes;
use muster_objects::well_known::{
    API_SERVICE, DEFAULT_NAMESPACE, ENDPOINT_SLICES, ENDPOINTS, SERVICE_NAME_LABEL, SERVICES,
};
use muster_objects::{Key, Labels, Meta};
use muster_proto::v1::{Preconditions, Write};
use serde_json::{Value, json};

use super::packing::{Bin, pack};
use super::view::{Ingress, LoadBalancer, OVER_CAPACITY_ANNOTATION, Service, ServiceStatus};
use super::wanted::{self, Groups, MIRRORED, SELECTED, SLICE_MANAGER_LABEL};
use super::world::World;

const ENDPOINTS_MANAGER: (&str, &str) = ("endpoints.kubernetes.io/managed-by", "endpoint-controller");
const HEADLESS_LABEL: &str = "service.kubernetes.io/headless";
const SKIP_MIRROR_LABEL: &str = "endpointslice.kubernetes.io/skip-mirror";
const FAMILY: &str = "IPv4";

/// The object that a Service's slices are made from, and which owns them.
struct Source<'a> {
    kind: &'static str,
    manager: &'static str,
    metadata: &'a Meta,
    service: &'a Service,
    groups: Groups,
}

pub fn plan(world: &World, key: &Key) -> Vec<Write> {
    let service = world.services.get(key).map(|service| &**service).filter(|service| !service.is_alias());
    let endpoints = world.endpoints.get(key);
    let is_api = (&*key.namespace, &*key.name) == (DEFAULT_NAMESPACE, API_SERVICE);
    let selected = service.and_then(|service| {
        let pods = world.selection.pods_of(key).filter_map(|pod| Some((pod, world.pods.get(pod)?.0.as_deref()?)));
        let groups = if is_api && !world.api.is_empty() {
            wanted::of_api(&world.api)
        } else {
            let slices = world.own_slices.get(key).filter_map(|name| world.slices.get(name));
            let stored = slices.flat_map(|slice| &slice.endpoints);
            service.selector().map(|_| wanted::of_pods(&key.name, service, &pods.collect::<Vec<_>>(), stored))?
        };
        Some(Source { kind: "Service", manager: SELECTED, metadata: &service.metadata, service, groups })
    });
    // Those of a Service that has lost its selector stay, for its user to take over.
    let is_left_over =
        |labels: &Labels| (service.is_none() || is_api) && labels.get(ENDPOINTS_MANAGER.0) == Some(ENDPOINTS_MANAGER.1);
    // Slices go first, since traffic waits for them.
    let mut plan = match (&selected, endpoints) {
        (Some(source), _) => {
            let mut plan = slices(world, key, Some(source));
            plan.extend(listing(world, key, source));
            plan
        }
        (None, Some(endpoints)) if is_left_over(&endpoints.metadata.labels) => {
            let mut plan = slices(world, key, None);
            plan.extend(removal(ENDPOINTS, key, &endpoints.metadata));
            plan
        }
        (None, endpoints) => {
            let endpoints = endpoints.filter(|it| it.metadata.labels.get(SKIP_MIRROR_LABEL) != Some("true"));
            let mirrored = service.zip(endpoints).map(|(service, endpoints)| {
                let (metadata, groups) = (&endpoints.metadata, wanted::of_endpoints(endpoints));
                Source { kind: "Endpoints", manager: MIRRORED, metadata, service, groups }
            });
            slices(world, key, mirrored.as_ref())
        }
    };
    plan.extend(service.and_then(|service| status(world, key, service)));
    plan
}

/// The Endpoints object.
fn listing(world: &World, key: &Key, source: &Source) -> Option<Write> {
    let (subsets, is_truncated) = wanted::subsets(&source.groups, source.service);
    let (labels, stored) = (labels(source, &[ENDPOINTS_MANAGER]), world.endpoints.get(key));
    if stored.map_or(source.metadata.is_deleting(), |it| {
        (&it.subsets, &it.metadata.labels, it.is_truncated) == (&subsets, &labels, is_truncated)
    }) {
        return None;
    }
    let annotations = json!({OVER_CAPACITY_ANNOTATION: is_truncated.then_some("truncated")});
    let mut object = json!({"metadata": {"name": &*key.name, "labels": labels}, "subsets": subsets});
    if is_truncated || stored.is_some() {
        object["metadata"]["annotations"] = annotations;
    }
    Some(put(ENDPOINTS, key, stored.map(|it| &it.metadata), object))
}

fn slices(world: &World, key: &Key, source: Option<&Source>) -> Vec<Write> {
    let own = world.own_slices.get(key).filter_map(|name| Some((name, &**world.slices.get(name)?)));
    let (usable, mut spare): (Vec<_>, Vec<_>) =
        own.filter(|(_, it)| !it.metadata.is_deleting()).partition(|(_, it)| {
            let owner = it.metadata.controller();
            &*it.address_type == FAMILY
                && source.zip(owner).is_some_and(|(source, owner)| source.metadata.uid == owner.uid)
        });
    let mut plan = Vec::new();
    if let Some(source) = source {
        let mut bins = pack(&source.groups, &usable.iter().map(|(_, slice)| *slice).collect::<Vec<_>>());
        // An empty slice tells readers that a Service with no pods has been looked at.
        let keeps_empty = source.manager == SELECTED && source.groups.is_empty();
        if keeps_empty && bins.is_empty() {
            bins.push(Bin::default());
        }
        let labels = labels(source, &[(SERVICE_NAME_LABEL, &key.name), (SLICE_MANAGER_LABEL, source.manager)]);
        let mut names = free_names(world, key, source);
        for (index, bin) in bins.iter().enumerate() {
            let (name, stored) = match usable.get(index).copied() {
                Some(stored) if bin.endpoints.is_empty() && !(keeps_empty && index == 0) => {
                    spare.push(stored);
                    continue;
                }
                Some((_, slice)) if bin.is_held_by(slice) && slice.metadata.labels == labels => continue,
                Some((name, slice)) => (name.clone(), Some(&slice.metadata)),
                // The garbage collector would delete it again, and the two would never finish.
                None if source.metadata.is_deleting() => continue,
                None => (names(), None),
            };
            let owner = json!({
                "apiVersion": "v1", "kind": source.kind, "name": &*key.name, "uid": source.metadata.uid,
                "controller": true, "blockOwnerDeletion": true,
            });
            let object = json!({
                "metadata": {"name": &*name.name, "labels": labels, "ownerReferences": [owner]},
                "addressType": FAMILY, "ports": bin.ports, "endpoints": bin.endpoints,
            });
            plan.push(put(ENDPOINT_SLICES, &name, stored, object));
        }
    }
    // Last, so that the Service is never without endpoints in between.
    plan.extend(spare.into_iter().filter_map(|(name, slice)| removal(ENDPOINT_SLICES, name, &slice.metadata)));
    plan
}

/// Names that no slice has. They follow from the source, so a plan that is made twice creates nothing twice.
fn free_names<'a>(world: &'a World, service: &'a Key, source: &Source) -> impl FnMut() -> Key + use<'a> {
    let mut hasher = DefaultHasher::new();
    source.metadata.uid.hash(&mut hasher);
    let mut suffix = hasher.finish() % 0xf_0000;
    move || loop {
        suffix += 1;
        let name = Key::new(&service.namespace, &format!("{}-{suffix:05x}", service.name));
        if world.slices.get(&name).is_none() {
            break name;
        }
    }
}

/// The source's labels, under the controller's own.
fn labels(source: &Source, own: &[(&str, &str)]) -> Labels {
    let mut labels: BTreeMap<_, _> = source.metadata.labels.iter().chain(own.iter().copied()).collect();
    labels.remove(HEADLESS_LABEL);
    labels.into_iter().chain(source.service.is_headless().then_some((HEADLESS_LABEL, ""))).collect()
}

/// Creates the object, or patches the version that was seen, which keeps others' annotations and finalizers.
fn put(resource: &str, key: &Key, stored: Option<&Meta>, mut object: Value) -> Write {
    let Some(stored) = stored else { return writes::create(resource, &key.namespace, &object) };
    object["metadata"]["resourceVersion"] = stored.resource_version.to_string().into();
    if let Some(labels) = object["metadata"]["labels"].as_object_mut() {
        for (name, _) in stored.labels.iter() {
            labels.entry(name).or_insert(Value::Null);
        }
    }
    writes::merge_patch(writes::target(resource, key), &object)
}

fn removal(resource: &str, key: &Key, stored: &Meta) -> Option<Write> {
    let seen = Preconditions { uid: stored.uid.to_string(), resource_version: stored.resource_version };
    (!stored.is_deleting()).then(|| writes::delete(writes::target(resource, key), seen, None))
}

fn status(world: &World, key: &Key, service: &Service) -> Option<Write> {
    if !service.is_balanced_here() {
        return None;
    }
    let ingress = world.ingress.iter().map(|ip| Ingress { ip: ip.to_string().into(), ip_mode: "VIP".into() });
    let status = ServiceStatus { load_balancer: LoadBalancer { ingress: ingress.collect() } };
    // The version keeps it off a Service that has changed its type meanwhile.
    let seen =
        Preconditions { uid: service.metadata.uid.to_string(), resource_version: service.metadata.resource_version };
    (status != service.status).then(|| writes::set_status(writes::target(SERVICES, key), seen, &status, &[]))
}
