//! Gets a container's image. Each pull is a job of its own pod, so one that is stuck delays no other.

use std::time::Duration;

use anyhow::{Context, Result};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Container, Pod};
use muster_control::Severity::{Normal, Warning};
use tokio::time::Instant;

use super::Agent;
use super::worker::{Job, Worker};
use crate::pod::memory::{NEVER_PULLED, PULL_FAILED, Pull, Setback};
use crate::pod::plan::needs_pull;
use crate::pod::pull_secrets::{self, Keyring};
use crate::pod::spec::{PodExt, image_of};
use crate::runtime::{Fault, Image, Login};
use crate::support::lock;

impl Agent {
    /// Tries each login in turn, or none if there is none. The error is that of the first, which fits best.
    async fn pull(&self, image: &str, logins: &[Login]) -> Result<()> {
        let images = self.runtime.images().context("the runtime has no images")?;
        let Err(error) = images.pull(image, logins.first()).await else { return Ok(()) };
        for login in logins.iter().skip(1) {
            if images.pull(image, Some(login)).await.is_ok() {
                return Ok(());
            }
        }
        Err(error)
    }
}

impl Worker {
    /// Unset if a pull has begun.
    pub async fn image(&mut self, pod: &Pod, container: &Container, attempt: u32) -> Result<Option<Image>, Fault> {
        let agent = self.agent.clone();
        let Some(images) = agent.runtime.images() else { return Ok(Some(Image::default())) };
        // It was for an image that the container no longer has.
        self.pulls.remove(&container.name).inspect(|pull| pull.abort());
        let name = image_of(container).to_owned();
        let found = images.find(&name).await.map_err(|error| Fault::new("ImageInspectError", error))?;
        let pull = self.memory.start_mut(container, attempt).pull;
        if !needs_pull(container, found.is_some(), pull).inspect_err(|fault| self.announce_refusal(container, fault))? {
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
        let start = self.memory.start_mut(container, attempt);
        if pull == Pull::Done {
            start.pull = Pull::NotBegun;
            return Err(Fault::new(PULL_FAILED, format_args!("image {name:?} is not present after its pull")));
        }
        start.pull = Pull::UnderWay;
        let logins = self.logins(pod, &name).await;
        self.event(&container.name, Normal, "Pulling", format_args!("Pulling image {name:?}"));
        let (agent, owner) = (self.agent.clone(), container.name.clone());
        let pull = self.jobs.spawn(async move {
            let began = Instant::now();
            Job::Pulled {
                result: agent.pull(&name, &logins).await.map(|()| began.elapsed()),
                container: owner,
                image: name,
            }
        });
        self.pulls.insert(container.name.clone(), pull);
        Ok(None)
    }

    /// An image that has come meanwhile ends the wait for its pull.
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
        if result.is_ok() {
            self.agent.note_pulled(image);
        }
        let Some(start) = self.memory.pulling(container, image) else { return };
        match result {
            Ok(took) => {
                start.pull = Pull::Done;
                // Pods that pause after a failed pull of this image can start now.
                let busy = lock(&self.agent.roster).busy();
                busy.into_iter().for_each(|uid| self.agent.wake_pod(uid));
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
                self.event(container, Warning, "Failed", format_args!("Error: {PULL_FAILED}"));
            }
        }
    }

    async fn logins(&self, pod: &Pod, image: &str) -> Vec<Login> {
        let stock = self.agent.stock(&self.uid, pod).await;
        let Keyring { logins, unusable } = pull_secrets::for_image(pod, &stock, image);
        if !unusable.is_empty() {
            let (names, outlook) = (unusable.join(", "), "attempting to pull the image may not succeed.");
            let message = format_args!("Unable to retrieve some image pull secrets ({names}); {outlook}");
            self.event("", Warning, "FailedToRetrieveImagePullSecret", message);
        }
        logins
    }

    /// Beside the event that every failed start gets.
    fn announce_refusal(&self, container: &Container, fault: &Fault) {
        let reason = if fault.reason == NEVER_PULLED { NEVER_PULLED } else { "InspectFailed" };
        self.event(&container.name, Warning, reason, format_args!("{}", fault.message));
    }
}
