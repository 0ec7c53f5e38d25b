//! Carries out a plan's steps. A failure is remembered or logged, and the next plan decides what follows from it.

use std::time::Duration;

use anyhow::{Context, Result};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Container, Pod};
use muster_control::Severity::{Normal, Warning};
use tokio::time::Instant;

use super::worker::{Job, Worker};
use crate::pod::environment::{Resolved, Surroundings};
use crate::pod::memory::{PULL_FAILED, Pull, Setback};
use crate::pod::plan::{Step, needs_pull};
use crate::pod::spec::{PodExt, image_of};
use crate::runtime::{Fault, Image, Launch, Observed, Sandbox};

impl Worker {
    pub async fn take(&mut self, step: Step, pod: &Pod, seen: &Observed) {
        let (agent, uid) = (self.agent.clone(), self.uid.clone());
        let done = match step {
            Step::StartSandbox { attempt } => return self.start_sandbox(pod, attempt).await,
            Step::Start { container, attempt, streak } => {
                let Some(((_, container), sandbox)) = pod.containers().nth(container).zip(seen.ready_sandbox()) else {
                    return;
                };
                if let Err(fault) = self.start(pod, container, sandbox, attempt, streak).await {
                    self.event(&container.name, Warning, "Failed", format_args!("Error: {}", fault.message));
                    Setback::record(&mut self.memory.start_mut(container, attempt).setback, fault, Timestamp::now());
                }
                return;
            }
            Step::Stop { id, container, kill_at, to_replace, failed } => {
                self.announce_stop(&id, &container, to_replace, failed);
                self.memory.replaced.extend(to_replace.then(|| id.clone()));
                self.prepare_stop(pod, seen, &id, kill_at);
                return self.stop(id, kill_at);
            }
            Step::StopSandbox { id } => {
                agent.runtime.stop_sandbox(&uid, &id).await.map(|()| self.memory.released.extend([id]))
            }
            Step::RemoveSandbox { id } => agent.runtime.remove_sandbox(&uid, &id).await,
            Step::Remove { id } => agent.runtime.remove(&uid, &id).await,
        };
        if let Err(error) = done {
            tracing::warn!(pod = ?pod.name(), error = format!("{error:#}"), "cannot clean up");
        }
    }

    async fn start_sandbox(&mut self, pod: &Pod, attempt: u32) {
        match self.agent.runtime.start_sandbox(&self.uid, pod, attempt).await {
            Ok(()) => self.memory.sandbox_setback = None,
            Err(fault) => {
                self.event("", Warning, fault.reason, format_args!("{}", fault.message));
                Setback::record(&mut self.memory.sandbox_setback, fault, Timestamp::now());
            }
        }
    }

    /// Starts the container, or else the pull that it needs first.
    async fn start(
        &mut self,
        pod: &Pod,
        container: &Container,
        sandbox: &Sandbox,
        attempt: u32,
        streak: u32,
    ) -> Result<(), Fault> {
        if pod.ephemeral(&container.name).is_some() {
            self.unsupported(pod, Some(&container.name)).map_or(Ok(()), Err)?;
        }
        let Some(image) = self.image(container, attempt).await? else { return Ok(()) };
        let resolved = if self.agent.runtime.is_simulated() {
            Resolved::default()
        } else {
            self.resolve(pod, container, sandbox)?
        };
        let Resolved { env, command, args } = resolved;
        self.agent
            .runtime
            .start(&self.uid, Launch { pod, container, sandbox, image, attempt, streak, command, args, env })
            .await?;
        self.event(&container.name, Normal, "Created", format_args!("Created container: {}", container.name));
        self.event(&container.name, Normal, "Started", format_args!("Started container {}", container.name));
        Ok(())
    }

    fn resolve(&self, pod: &Pod, container: &Container, sandbox: &Sandbox) -> Result<Resolved, Fault> {
        let (host_address, allocatable) = (&self.agent.machine.address.to_string(), &self.agent.machine.allocatable());
        let pod_address = sandbox.address.as_ref().filter(|_| !pod.on_host_network()).unwrap_or(host_address);
        Surroundings { pod, pod_address, host_address, allocatable }
            .resolve(container)
            .map_err(|why| Fault::new(Fault::CONFIG, why))
    }

    /// Unset if a pull has begun.
    async fn image(&mut self, container: &Container, attempt: u32) -> Result<Option<Image>, Fault> {
        let agent = self.agent.clone();
        let Some(images) = agent.runtime.images() else { return Ok(Some(Image::default())) };
        // It was for an image that the container no longer has.
        self.pulls.remove(&container.name).inspect(|pull| pull.abort());
        let name = image_of(container).to_owned();
        let found = images.find(&name).await.map_err(|error| Fault::new("ImageInspectError", error))?;
        let start = self.memory.start_mut(container, attempt);
        let pull = start.pull;
        if !needs_pull(container, found.is_some(), pull)? {
            if pull == Pull::NotBegun {
                self.event(
                    &container.name,
                    Normal,
                    "Pulled",
                    format_args!("Container image {name:?} already present on machine"),
                );
            }
            return Ok(found);
        }
        if pull == Pull::Done {
            start.pull = Pull::NotBegun;
            return Err(Fault::new(PULL_FAILED, format_args!("image {name:?} is not present after its pull")));
        }
        start.pull = Pull::UnderWay;
        self.event(&container.name, Normal, "Pulling", format_args!("Pulling image {name:?}"));
        let (agent, owner) = (self.agent.clone(), container.name.clone());
        let pull = self.jobs.spawn(async move {
            let began = Instant::now();
            let pulling = async { agent.runtime.images().context("the runtime has no images")?.pull(&name).await };
            Job::Pulled { result: pulling.await.map(|()| began.elapsed()), container: owner, image: name }
        });
        self.pulls.insert(container.name.clone(), pull);
        Ok(None)
    }

    /// An image that has been imported meanwhile ends the wait for its pull.
    pub async fn notice_new_images(&mut self, pod: &Pod) -> Result<()> {
        let agent = self.agent.clone();
        let Some(images) = agent.runtime.images().filter(|images| images.arrivals() != self.image_arrivals) else {
            return Ok(());
        };
        let arrivals = images.arrivals();
        for (_, container) in pod.containers() {
            if self.memory.awaits_image(container) && images.find(image_of(container)).await?.is_some() {
                self.pulls.remove(&container.name).inspect(|pull| pull.abort());
                self.memory.start_afresh(container);
            }
        }
        self.image_arrivals = arrivals;
        Ok(())
    }

    pub fn pulled(&mut self, container: &str, image: &str, result: Result<Duration>) {
        let Some(start) = self.memory.pulling(container, image) else { return };
        match result {
            Ok(took) => {
                start.pull = Pull::Done;
                self.event(
                    container,
                    Normal,
                    "Pulled",
                    format_args!("Successfully pulled image {image:?} in {took:.1?}"),
                );
            }
            Err(error) => {
                start.pull = Pull::NotBegun;
                Setback::record(&mut start.setback, Fault::new(PULL_FAILED, &error), Timestamp::now());
                self.event(container, Warning, "Failed", format_args!("Failed to pull image {image:?}: {error:#}"));
            }
        }
    }
}
