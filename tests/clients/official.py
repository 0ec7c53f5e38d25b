"""Drives a cluster, named by KUBECONFIG, with the official Python client. It parses every reply into its own types."""

import base64
import datetime
import os
from collections.abc import Callable
from typing import Any

from kubernetes import client, config, dynamic, watch

NAMESPACE = "default"
PATIENCE_SECONDS = 120


def refusal(call: Callable[[], object]) -> int:
    try:
        call()
    except client.ApiException as error:
        return int(error.status)
    raise AssertionError("the request was not refused")


def names(listed: Any) -> list[str]:
    return [item.metadata.name for item in listed.items]


def secrets(core: client.CoreV1Api) -> None:
    def create(name: str) -> Any:
        metadata = client.V1ObjectMeta(name=name, labels={"from": "python"})
        return core.create_namespaced_secret(NAMESPACE, client.V1Secret(metadata=metadata, string_data={"key": name}))

    def page(**options: object) -> Any:
        return core.list_namespaced_secret(NAMESPACE, **options)

    first, _, _ = create("a"), create("b"), create("c")
    assert base64.b64decode(first.data["key"]) == b"a"
    assert refusal(lambda: create("a")) == 409
    start = page(limit=2)
    assert (names(start), start.metadata.remaining_item_count) == (["a", "b"], 1)

    core.patch_namespaced_secret("a", NAMESPACE, {"stringData": {"more": "x"}})
    assert refusal(lambda: core.replace_namespaced_secret("a", NAMESPACE, first)) == 409
    core.delete_collection_namespaced_secret(NAMESPACE, label_selector="from=python")
    assert refusal(lambda: core.read_namespaced_secret("a", NAMESPACE)) == 404

    version = start.metadata.resource_version
    assert names(page(limit=2, _continue=start.metadata._continue)) == ["c"]
    assert names(page(resource_version=version, resource_version_match="Exact")) == ["a", "b", "c"]
    changes = watch.Watch().stream(core.list_namespaced_secret, NAMESPACE, resource_version=version, timeout_seconds=1)
    assert [change["type"] for change in changes] == ["MODIFIED", "DELETED", "DELETED", "DELETED"]


def deployment(apps: client.AppsV1Api, core: client.CoreV1Api) -> None:
    template = client.V1PodTemplateSpec(
        metadata=client.V1ObjectMeta(labels={"app": "web"}),
        spec=client.V1PodSpec(containers=[client.V1Container(name="web", image="web:1")]),
    )
    spec = client.V1DeploymentSpec(selector=client.V1LabelSelector(match_labels={"app": "web"}), template=template)
    web = client.V1Deployment(metadata=client.V1ObjectMeta(name="web"), spec=spec)
    apps.create_namespaced_deployment(NAMESPACE, web)
    assert apps.patch_namespaced_deployment_scale("web", NAMESPACE, {"spec": {"replicas": 2}}).spec.replicas == 2
    changes = watch.Watch().stream(apps.list_namespaced_deployment, NAMESPACE, timeout_seconds=PATIENCE_SECONDS)
    assert any(change["object"].status.ready_replicas == 2 for change in changes)
    assert [pod.status.phase for pod in core.list_pod_for_all_namespaces().items] == ["Running"] * 2
    assert names(core.list_node()) == ["sim-1"]


def service(core: client.CoreV1Api) -> None:
    body = {"metadata": {"name": "web"}, "spec": {"ports": [{"port": 80}]}}
    address = core.replace_namespaced_service("web", NAMESPACE, body).spec.cluster_ip
    assert core.delete_namespaced_service("web", NAMESPACE).spec.cluster_ip == address


def events_in_both_groups(events: client.EventsV1Api, core: client.CoreV1Api) -> None:
    event = client.EventsV1Event(
        metadata=client.V1ObjectMeta(name="tried"),
        event_time=datetime.datetime.now(datetime.UTC).replace(microsecond=1),
        regarding=client.V1ObjectReference(kind="Pod", namespace=NAMESPACE, name="subject"),
        reporting_controller="example.com/python",
        reporting_instance="one",
        action="Try",
        reason="Tried",
        type="Normal",
        note="once",
    )
    version = events.create_namespaced_event(NAMESPACE, event).metadata.resource_version
    series = {"count": 2, "lastObservedTime": "2026-01-01T00:00:00.000000Z"}
    assert events.patch_namespaced_event("tried", NAMESPACE, {"series": series}).series.count == 2
    assert refusal(lambda: events.patch_namespaced_event("tried", NAMESPACE, {"note": "twice"})) == 422
    stored = core.read_namespaced_event("tried", NAMESPACE)
    assert (stored.message, stored.series.count) == ("once", 2)
    about = {"field_selector": "regarding.name=subject"}
    assert names(events.list_namespaced_event(NAMESPACE, **about)) == ["tried"]
    events.delete_namespaced_event("tried", NAMESPACE)
    changes = watch.Watch().stream(
        events.list_namespaced_event, NAMESPACE, resource_version=version, timeout_seconds=1, **about
    )
    assert [(change["type"], change["object"].note) for change in changes] == [
        ("MODIFIED", "once"),
        ("DELETED", "once"),
    ]


def autoscaler_in_both_versions(first: client.AutoscalingV1Api, second: client.AutoscalingV2Api) -> None:
    target = {"apiVersion": "apps/v1", "kind": "Deployment", "name": "web"}
    spec = {"scaleTargetRef": target, "maxReplicas": 3, "targetCPUUtilizationPercentage": 40}
    created = first.create_namespaced_horizontal_pod_autoscaler(NAMESPACE, {"metadata": {"name": "web"}, "spec": spec})
    assert created.spec.target_cpu_utilization_percentage == 40
    [metric] = second.read_namespaced_horizontal_pod_autoscaler("web", NAMESPACE).spec.metrics
    assert metric.resource.target.average_utilization == 40


def discovery_and_apply(cache_file: str) -> None:
    api = dynamic.DynamicClient(client.ApiClient(), cache_file=cache_file)
    leases = api.resources.get(api_version="coordination.k8s.io/v1", kind="Lease")
    lease = {"apiVersion": leases.group_version, "kind": "Lease", "metadata": {"name": "lock"}}
    body = {**lease, "spec": {"holderIdentity": "python"}}
    applied = api.server_side_apply(leases, body=body, namespace=NAMESPACE, field_manager="python")
    assert (applied.spec.holderIdentity, applied.metadata.managedFields[0].manager) == ("python", "python")


def main() -> None:
    config.load_kube_config()
    core = client.CoreV1Api()
    assert client.VersionApi().get_code().minor == "34"
    secrets(core)
    deployment(client.AppsV1Api(), core)
    service(core)
    events_in_both_groups(client.EventsV1Api(), core)
    autoscaler_in_both_versions(client.AutoscalingV1Api(), client.AutoscalingV2Api())
    discovery_and_apply(f"{os.environ['KUBECONFIG']}.discovery")


if __name__ == "__main__":
    main()
