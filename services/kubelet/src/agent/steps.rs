//! Carries out a plan's steps. A failure is remembered or logged, and the next plan decides what follows from it.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Container, Pod};
use muster_control::Severity::{Normal, Warning};

use super::worker::Worker;
use crate::pod::environment::Resolved;
use crate::pod::memory::Setback;
use crate::pod::plan::Step;
use crate::pod::spec::PodExt;
use crate::runtime::{Fault, Launch, Observed, Sandbox};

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
        let start = async {
            self.set_up_volumes(pod).await?;
            self.agent.runtime.start_sandbox(&self.uid, pod, attempt).await
        };
        match start.await {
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
        let Some(image) = self.image(pod, container, attempt).await? else { return Ok(()) };
        let (Resolved { env, command, args }, mounts) = self.resolve(pod, container, sandbox).await?;
        let devices = self.devices(pod, container).await?;
        let env = devices.with_env(env);
        self.agent
            .runtime
            .start(
                &self.uid,
                Launch { pod, container, sandbox, image, attempt, streak, command, args, env, mounts, devices },
            )
            .await?;
        self.event(&container.name, Normal, "Created", format_args!("Created container: {}", container.name));
        self.event(&container.name, Normal, "Started", format_args!("Started container {}", container.name));
        Ok(())
    }
}
