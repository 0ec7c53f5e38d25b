//! What a container's `postStart` and `preStop` hooks ask for.

use std::time::Duration;

use k8s_openapi::api::core::v1::{Container, LifecycleHandler};

use super::probe::{self, Action};

#[derive(Debug, PartialEq)]
pub enum Hook {
    Act(Action),
    Sleep(Duration),
    /// With the reason why it cannot be carried out.
    Invalid(String),
}

pub fn post_start(container: &Container) -> Option<&LifecycleHandler> {
    container.lifecycle.as_ref()?.post_start.as_ref()
}

pub fn pre_stop(container: &Container) -> Option<&LifecycleHandler> {
    container.lifecycle.as_ref()?.pre_stop.as_ref()
}

impl Hook {
    /// `address` is the pod's. Unlike a probe's, a hook's command has no variables expanded.
    pub fn of(handler: &LifecycleHandler, container: &Container, address: Option<&str>) -> Self {
        if let Some(exec) = &handler.exec {
            Self::Act(Action::Exec(exec.command.clone().unwrap_or_default()))
        } else if let Some(get) = &handler.http_get {
            probe::http_action(get, container, address).map_or_else(Self::Invalid, Self::Act)
        } else if let Some(sleep) = &handler.sleep {
            Self::Sleep(Duration::from_secs(sleep.seconds.try_into().unwrap_or(0)))
        } else {
            Self::Invalid("tcpSocket is not supported as a hook".into())
        }
    }
}
