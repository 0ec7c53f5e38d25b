//! Objects that the server cannot check until another one, in the same files, exists.

use crate::Manifest;

/// The manifest that must be stored before `manifest` can even be tried.
pub fn prerequisite<'a>(manifest: &Manifest, all: &'a [Manifest]) -> Option<&'a Manifest> {
    let (spec, is_pod) = (&manifest.object["spec"], (manifest.api_version(), manifest.kind()) == ("v1", "Pod"));
    let group = manifest.api_version().split_once('/').map(|(group, _)| group);
    all.iter().find(|other| match other.kind() {
        "CustomResourceDefinition" => {
            let defined = &other.object["spec"];
            defined["names"]["kind"] == manifest.kind() && group.is_some_and(|group| defined["group"] == group)
        }
        "ServiceAccount" => is_pod && spec["serviceAccountName"] == other.name(),
        "PriorityClass" => is_pod && spec["priorityClassName"] == other.name(),
        _ => false,
    })
}
