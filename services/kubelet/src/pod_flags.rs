//! The flags that decide how a node treats its pods.

use std::time::Duration;

use crate::agent::Policy;
use crate::pod::history::DEFAULT_MAX_BACK_OFF;
use crate::pod::sysctls;
use crate::runtime::cri::CgroupDriver;

#[derive(Debug, clap::Args)]
pub struct PodFlags {
    /// The longest pause before a container that keeps crashing runs again, from 1s to 5m [default: 30s]
    #[arg(long, value_name = "DURATION", value_parser = restart_period)]
    max_container_restart_period: Option<Duration>,
    /// Further sysctls that pods may set, such as net.core.somaxconn,kernel.msg*
    #[arg(long, value_name = "NAME,...", value_delimiter = ',', value_parser = sysctls::pattern)]
    allowed_unsafe_sysctls: Vec<String>,
    /// Give the runtime's seccomp profile to containers that name none
    #[arg(long)]
    pub seccomp_default: bool,
    /// What makes the containers' cgroups [default: a given runtime's own, and cgroupfs for a private containerd]
    #[arg(long, value_enum)]
    pub cgroup_driver: Option<CgroupDriver>,
}

fn restart_period(text: &str) -> Result<Duration, String> {
    let period = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    let is_usable = (Duration::from_secs(1)..=Duration::from_secs(300)).contains(&period);
    is_usable.then_some(period).ok_or_else(|| "must be from 1s to 5m".into())
}

impl PodFlags {
    /// The flag that only containers can honour, if one is given.
    pub fn needing_containers(&self) -> Option<&'static str> {
        self.seccomp_default.then_some("--seccomp-default").or(self.cgroup_driver.map(|_| "--cgroup-driver"))
    }

    pub fn policy(&self) -> Policy {
        Policy {
            max_back_off: self.max_container_restart_period.unwrap_or(DEFAULT_MAX_BACK_OFF),
            unsafe_sysctls: self.allowed_unsafe_sysctls.clone(),
        }
    }
}
