//! Carries out one hook of one container.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use tokio::time::{Instant, sleep, timeout};

use super::http;
use crate::pod::hook::Hook;
use crate::pod::probe::Action;
use crate::runtime::{Executed, Runtime, Uid};

/// A `postStart` hook comes within milliseconds of the start, when few servers listen yet.
const LISTENING_PATIENCE: Duration = Duration::from_secs(2);
const REDIAL_PAUSE: Duration = Duration::from_millis(50);

pub async fn run_hook(hook: &Hook, runtime: &dyn Runtime, uid: &Uid, run: &str, time: Duration) -> Result<()> {
    let late = || format!("it did not end within {} seconds", time.as_secs());
    match hook {
        Hook::Invalid(why) => bail!("{why}"),
        Hook::Sleep(length) => timeout(time, sleep(*length)).await.ok().with_context(late),
        Hook::Act(Action::Exec(command)) => {
            let Executed { code, output } = runtime.execute(uid, run, command, time).await?.with_context(late)?;
            ensure!(code == 0, "the command exited with {code}: {}", output.trim_end());
            Ok(())
        }
        Hook::Act(Action::Http { place, is_tls, path, headers }) => {
            let began = Instant::now();
            let calling = async {
                loop {
                    match http::call(place, *is_tls, path, headers).await {
                        Err(error) if is_refusal(&error) && began.elapsed() < LISTENING_PATIENCE => {
                            sleep(REDIAL_PAUSE).await;
                        }
                        result => return result,
                    }
                }
            };
            timeout(time, calling).await.ok().with_context(late)?
        }
        Hook::Act(Action::Tcp(_) | Action::Grpc { .. }) => bail!("only a probe can have this action"),
    }
}

fn is_refusal(error: &anyhow::Error) -> bool {
    error.downcast_ref::<std::io::Error>().is_some_and(|error| error.kind() == std::io::ErrorKind::ConnectionRefused)
}
