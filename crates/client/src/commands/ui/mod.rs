//! `muster ui`. A browser has neither the kubeconfig's credentials nor its trust in the gateway, so this stands between.

mod door;

use std::convert::Infallible;
use std::io::Write;
use std::net::Ipv4Addr;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use serde_json::json;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

use self::door::Door;
use super::Cluster;
use crate::output::{self, Output, remark};

/// A browser opens six.
const MAX_CONNECTIONS: usize = 64;
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
/// After a failed accept, as when the process is out of files.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

const EXAMPLES: &str = "\
It serves the page on loopback until Ctrl-C. The link that it prints signs in as the kubeconfig's user, for this page only.

Examples:
  muster ui
  muster ui -n shop
  muster ui --no-browser --local-port 8001";

#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Ui {
    /// Port on this machine, or 0 for a free one
    #[arg(long, value_name = "N", default_value_t = 0)]
    local_port: u16,
    /// Only print the link
    #[arg(long)]
    no_browser: bool,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    cluster: Cluster,
}

impl Ui {
    pub(super) async fn run(self, out: &mut dyn Write) -> anyhow::Result<()> {
        let api = self.cluster.connect()?;
        drop(api.open("/ui/", "text/html").await.context("cannot get the status page")?);
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, self.local_port)).await;
        let listener = listener.with_context(|| format!("--local-port: cannot listen on port {}", self.local_port))?;
        let scope = (if self.cluster.namespace.is_some() { "namespace" } else { "home" }, self.cluster.namespace(&api));
        let (address, door) = (listener.local_addr()?, Arc::new(Door::new(api.clone())));
        // A browser sends no fragment to any server.
        let link = |key| {
            let fragment = form_urlencoded::Serializer::new(String::new()).extend_pairs([key, scope]).finish();
            format!("http://{address}/ui/#{fragment}")
        };
        let url = link(("token", &door.token));
        let shown = match self.output.is_json() {
            true => output::json_line(&json!({"url": url})),
            false => format!(
                "The status page is at this link until Ctrl-C. Whoever has the link sees what you see.\n  {url}\n"
            ),
        };
        output::print(out, &shown)?;
        if !self.no_browser {
            // Other users can read a command line, so the browser's link works only once.
            open_browser(&link(("code", &door.code)));
        }
        match serve(listener, door).await {}
    }
}

fn open_browser(link: &str) {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty());
    let desktop = variable("DISPLAY").or(variable("WAYLAND_DISPLAY")).map(|_| "xdg-open".into());
    let Some(program) = variable("BROWSER").or(desktop) else { return };
    let mut command = tokio::process::Command::new(&program);
    // In a group of its own, the browser outlives Ctrl-C.
    command.arg(link).process_group(0).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    if let Err(error) = command.spawn() {
        remark(format_args!("Open the link yourself, since {} does not start: {error}", program.display()));
    }
}

async fn serve(listener: TcpListener, door: Arc<Door>) -> Infallible {
    let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    loop {
        let place = places.clone().acquire_owned().await;
        let Ok((socket, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_PAUSE).await;
            continue;
        };
        let door = door.clone();
        tokio::spawn(async move {
            let _until_it_closes = place;
            let service = service_fn(|request| {
                let (head, _) = http::Request::into_parts(request);
                let door = door.clone();
                async move { Ok::<_, Infallible>(door.answer(&head).await) }
            });
            let mut protocol = http1::Builder::new();
            protocol.timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT);
            // The page tells of a broken connection itself.
            let _ = protocol.serve_connection(TokioIo::new(socket), service).await;
        });
    }
}
