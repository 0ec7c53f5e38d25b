//! The routes that Kubernetes does not have: the status page, and what it, `muster status` and `muster why` read.

mod feed;
mod page;
mod services;

use muster_control::Store;
use muster_objects::ApiError;
use muster_rpc::{Credentials, Identity};

pub use self::page::asset;
use crate::query::Query;
use crate::reply::Response;
use crate::share::Share;

#[derive(Debug, PartialEq)]
pub enum Overview<'a> {
    Feed,
    ControlPlane,
    Placement { namespace: &'a str, pod: &'a str },
}

impl<'a> Overview<'a> {
    pub fn at(path: &'a str) -> Option<Self> {
        match Vec::from_iter(path.strip_prefix("/muster/v1/")?.split('/'))[..] {
            ["feed"] => Some(Self::Feed),
            ["controlplane"] => Some(Self::ControlPlane),
            ["namespaces", namespace, "pods", pod, "placement"] => Some(Self::Placement { namespace, pod }),
            _ => None,
        }
    }

    /// `store` has the gateway's own identity, and `watches` is the caller's share of them.
    pub async fn answer(
        self,
        store: &Store,
        credentials: &Credentials,
        caller: &Identity,
        query: &Query<'_>,
        watches: Share,
    ) -> Result<Response, ApiError> {
        match self {
            Self::Feed => feed::open(store, caller, query.get("namespace").unwrap_or_default(), watches).await,
            Self::ControlPlane => services::control_plane(&store.on_behalf_of(caller.clone())).await,
            Self::Placement { namespace, pod } => services::placement(store, credentials, caller, namespace, pod).await,
        }
    }
}
