//! The CRI calls that reach into a running pod.

use std::time::Duration;

use anyhow::Result;
use muster_foreign_proto::cri::{AttachRequest, ExecRequest, ExecSyncRequest, PortForwardRequest};
use muster_proto::v1::Console;
use tokio::time::timeout;
use tonic::Code;

use super::Cri;
use super::client::{CALL_TIMEOUT, Client, call, plain};
use crate::runtime::{Executed, Streams};

/// Unset if the runtime ended it for lack of time.
pub async fn execute(client: &Client, id: String, command: &[String], time: Duration) -> Result<Option<Executed>> {
    let request = ExecSyncRequest { container_id: id, cmd: command.into(), timeout: time.as_secs_f64().round() as i64 };
    match timeout(time + CALL_TIMEOUT, client.runtime().exec_sync(request)).await?.map(tonic::Response::into_inner) {
        Ok(done) => Ok(Some(Executed::new(done.exit_code, [&done.stdout, &done.stderr]))),
        Err(status) if status.code() == Code::DeadlineExceeded => Ok(None),
        Err(status) => Err(plain(status)),
    }
}

#[tonic::async_trait]
impl Streams for Cri {
    async fn to_run(&self, id: &str, console: Console) -> Result<String> {
        let Console { command: cmd, stdin, stdout, stderr, tty, .. } = console;
        // A terminal has only one output.
        let (container_id, stderr, mut runtime) = (self.bare(id), stderr && !tty, self.client.runtime());
        Ok(if cmd.is_empty() {
            call(runtime.attach(AttachRequest { container_id, stdin, stdout, stderr, tty })).await?.url
        } else {
            call(runtime.exec(ExecRequest { container_id, cmd, stdin, stdout, stderr, tty })).await?.url
        })
    }

    async fn to_ports(&self, sandbox: &str, port: Vec<i32>) -> Result<String> {
        Ok(call(self.client.runtime().port_forward(PortForwardRequest { pod_sandbox_id: sandbox.into(), port }))
            .await?
            .url)
    }
}
