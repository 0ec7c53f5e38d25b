//! The registry's kinds as the HTTP API shows them: by API version, each with its verbs and parts.

use muster_kinds::Kind;
use muster_objects::well_known::{NAMESPACES, PODS};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verb {
    Create,
    Delete,
    DeleteCollection,
    Get,
    List,
    Patch,
    Update,
    Watch,
}

impl Verb {
    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

/// A subresource.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Part {
    Attach,
    Binding,
    EphemeralContainers,
    Eviction,
    Exec,
    Log,
    PortForward,
    Scale,
    Status,
}

impl Part {
    pub fn name(self) -> &'static str {
        match self {
            Self::Attach => "attach",
            Self::Binding => "binding",
            Self::EphemeralContainers => "ephemeralcontainers",
            Self::Eviction => "eviction",
            Self::Exec => "exec",
            Self::Log => "log",
            Self::PortForward => "portforward",
            Self::Scale => "scale",
            Self::Status => "status",
        }
    }

    /// It is served as an upgraded connection to the pod.
    pub fn is_tunnel(self) -> bool {
        matches!(self, Self::Attach | Self::Exec | Self::PortForward)
    }

    pub fn verbs(self) -> &'static [Verb] {
        match self {
            Self::Attach | Self::Exec | Self::PortForward => &[Verb::Create, Verb::Get],
            Self::Binding | Self::Eviction => &[Verb::Create],
            Self::Log => &[Verb::Get],
            Self::EphemeralContainers | Self::Scale | Self::Status => &[Verb::Get, Verb::Patch, Verb::Update],
        }
    }

    /// The API version and kind of what this part reads and writes.
    pub fn object_type(self, of: &Kind) -> (&'static str, &'static str) {
        match self {
            Self::Attach => ("v1", "PodAttachOptions"),
            Self::Binding => ("v1", "Binding"),
            Self::Eviction => ("policy/v1", "Eviction"),
            Self::Exec => ("v1", "PodExecOptions"),
            Self::PortForward => ("v1", "PodPortForwardOptions"),
            Self::Scale => ("autoscaling/v1", "Scale"),
            Self::EphemeralContainers | Self::Log | Self::Status => (of.api_version, of.kind),
        }
    }
}

/// Each in every version in which it is served.
pub fn built_in() -> impl Iterator<Item = &'static Kind> {
    muster_kinds::all().iter().chain(muster_kinds::aliases().iter().map(|alias| &alias.kind))
}

/// Sorted, so that a group's versions are together.
pub fn api_versions() -> Vec<&'static str> {
    let mut versions: Vec<_> = built_in().map(|kind| kind.api_version).collect();
    versions.sort_unstable();
    versions.dedup();
    versions
}

/// The group, which is empty for the core group, and the version.
pub fn split_api_version(api_version: &str) -> (&str, &str) {
    api_version.split_once('/').unwrap_or(("", api_version))
}

pub fn kinds(api_version: &str) -> impl Iterator<Item = &'static Kind> {
    built_in().filter(move |kind| kind.api_version == api_version)
}

pub fn find(api_version: &str, plural: &str) -> Option<&'static Kind> {
    kinds(api_version).find(|kind| kind.plural == plural)
}

pub fn verbs(kind: &Kind) -> &'static [Verb] {
    use Verb::{Create, Delete, DeleteCollection, Get, List, Patch, Update, Watch};
    // As in Kubernetes, no one request can delete every namespace.
    if kind.resource == NAMESPACES {
        &[Create, Delete, Get, List, Patch, Update, Watch]
    } else {
        &[Create, Delete, DeleteCollection, Get, List, Patch, Update, Watch]
    }
}

pub fn parts(kind: &Kind) -> impl Iterator<Item = Part> {
    let all = [
        Part::Attach,
        Part::Binding,
        Part::EphemeralContainers,
        Part::Eviction,
        Part::Exec,
        Part::Log,
        Part::PortForward,
        Part::Scale,
        Part::Status,
    ];
    all.into_iter().filter(|part| match part {
        Part::Attach | Part::Exec | Part::PortForward => kind.resource == PODS,
        Part::Scale => kind.has_scale,
        Part::Status => kind.has_status,
        Part::Binding | Part::EphemeralContainers | Part::Eviction | Part::Log => {
            kind.extra_subresources.contains(&part.name())
        }
    })
}
