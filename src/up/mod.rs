//! `muster up`: a whole cluster on one machine, as supervised child processes.

mod args;
mod child;
mod layout;
mod logs;
mod roster;
mod supervisor;
mod welcome;

use anyhow::Result;
use muster_client::{Api, Manifest, kubeconfig_text, read_manifests};
use muster_rpc::files::{self, DirectoryLock};
use muster_rpc::process::stop_signal;
use tracing::level_filters::LevelFilter;

pub use self::args::Args;
pub use self::child::{STOP_WITH_PODS, follow_supervisor};
use self::layout::Layout;
pub use self::logs::ERROR_PREFIX;
use self::supervisor::Supervisor;

pub async fn run(mut args: Args, log_level: LevelFilter) -> Result<()> {
    let stop = stop_signal()?;
    // What can be refused is refused before anything starts.
    let manifests = if args.filename.is_empty() { Vec::new() } else { read_manifests(&args.filename)? };
    let runtime_note = args.resolve()?;
    let _lock = DirectoryLock::take(&args.data_dir)?;
    let layout = Layout::prepare(&args, log_level)?;

    let supervisor = Supervisor::new(&layout)?;
    let result = tokio::select! {
        failed = operate(&args, &layout, &supervisor, &manifests, runtime_note) => failed,
        failed = supervisor.failure() => Err(failed),
        () = stop => {
            welcome::say("Stopping.");
            Ok(())
        }
    };
    supervisor.stop().await;
    result
}

/// Ends only with an error.
async fn operate(
    args: &Args,
    layout: &Layout,
    supervisor: &Supervisor,
    manifests: &[Manifest],
    note: Option<String>,
) -> Result<()> {
    layout.wait_for_earlier_run().await?;
    // The store goes first, so that one that cannot start leaves no nodes to clean up.
    supervisor.start(std::slice::from_ref(&layout.store))?;
    supervisor.until_healthy(std::slice::from_ref(&layout.store)).await?;
    supervisor.start(&layout.control_plane)?;
    supervisor.start(&layout.nodes)?;
    supervisor.until_healthy(&layout.control_plane).await?;

    let admin = &layout.admin;
    let kubeconfig = kubeconfig_text(&layout.api_url, &admin.ca, &admin.certificate, &admin.key);
    files::replace(&layout.kubeconfig(), kubeconfig.as_bytes())?;
    welcome::announce(args, layout, note.as_deref());
    supervisor.until_healthy(&layout.nodes).await?;
    supervisor.restart_from_now_on();

    welcome::show_progress(&Api::from_kubeconfig(&layout.kubeconfig())?, args, manifests).await?;
    welcome::suggest(args, layout, manifests);
    logs::keep_trimmed(layout.log_dir()).await
}
