//! The parent of one container's command. It outlives the kubelet, writes the log, and records the exit code.
//!
//! It passes SIGTERM on to the command, and answers [`KILL_SIGNAL`] with SIGKILL. When the command ends, so does
//! everything that the command started, as in a container.

use std::io::{self, Write};
use std::os::fd::{OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use jiff::Timestamp;
use rustix::process::{self, Pid, Signal, WaitOptions};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::signal::unix::{self, SignalKind, signal};
use tokio::sync::Mutex;

use super::record::{self, Order, Started};
use crate::logs;
use crate::runtime::Exit;
use crate::runtime::exits::Stat;
use crate::support::names_in;

pub const KILL_SIGNAL: Signal = Signal::USR1;
/// The code and reason that containerd gives a command which cannot be executed.
const START_ERROR: (i32, &str) = (128, "StartError");
/// The length at which containerd splits lines.
const READ_BYTES: usize = 16 << 10;
/// A descendant that became another user cannot be killed, and must not hide the exit for ever.
const CLEAR_UP_TIMEOUT: Duration = Duration::from_secs(2);

/// Whatever started the kubelet may have left descriptors open, which are not for pods.
pub fn close_inherited_descriptors() -> io::Result<()> {
    for descriptor in names_in(Path::new("/proc/self/fd"))?.iter().filter_map(|name| name.parse::<RawFd>().ok()) {
        if descriptor > 2 {
            // One of them was the listing's own, and is closed already.
            let _ = nix::unistd::close(descriptor);
        }
    }
    Ok(())
}

pub async fn run(folder: &Path) -> Result<()> {
    let order: Order = record::read(&folder.join(record::ORDER))?.context("the folder holds no run")?;
    let signals = [
        signal(SignalKind::terminate())?,
        signal(SignalKind::from_raw(KILL_SIGNAL.as_raw()))?,
        signal(SignalKind::child())?,
    ];
    let exit = match start(&order) {
        Ok((child, log)) => supervise(folder, child, log, signals).await?,
        Err(error) => Exit { reason: START_ERROR.1.into(), message: format!("{error:#}"), ..Exit::now(START_ERROR.0) },
    };
    record::write_exit(folder, &exit)
}

fn start(order: &Order) -> Result<(Child, logs::Writer)> {
    process::setsid().context("cannot start a session")?;
    process::set_child_subreaper(Some(process::getpid())).context("cannot adopt orphans")?;
    let log = logs::Writer::create(&order.log_file, order.rotation).context("cannot create the log")?;
    let mut command = prepare(order, &order.words)?;
    command.process_group(0);
    command
        .stdin(if order.keep_input_open { Stdio::piped() } else { Stdio::null() })
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    Ok((command.spawn().with_context(|| not_executed(&command))?, log))
}

/// Becomes another command, in the surroundings of the run's own.
pub fn replace_with(folder: &Path, words: &[String]) -> Result<()> {
    let order: Order = record::read(&folder.join(record::ORDER))?.context("the folder holds no run")?;
    let mut command = prepare(&order, words)?;
    Err(command.exec()).with_context(|| not_executed(&command))
}

fn prepare(order: &Order, words: &[String]) -> Result<Command> {
    if order.no_new_privileges {
        rustix::thread::set_no_new_privs(true).context("cannot give up privileges")?;
    }
    let (program, args) = words.split_first().context("there is no command")?;
    let mut command = Command::new(program);
    command.args(args).env_clear().envs(order.env.iter().cloned()).current_dir(&order.working_dir);
    Ok(command)
}

fn not_executed(command: &Command) -> String {
    format!("cannot execute {:?} in {:?}", command.get_program(), command.get_current_dir().unwrap_or(Path::new("/")))
}

async fn supervise(folder: &Path, mut child: Child, log: logs::Writer, signals: [unix::Signal; 3]) -> Result<Exit> {
    let (command, [mut terminate, mut kill, mut child_ended]) = (Pid::from_child(&child), signals);
    let started = Started {
        at: Timestamp::now(),
        shim: std::process::id(),
        command: child.id(),
        command_stat: Stat::of(child.id()),
    };
    if let Err(error) = record::write(&folder.join(record::STARTED), &started) {
        process::kill_process_group(command, Signal::KILL)?;
        return Err(error);
    }
    // The kubelet waits for this line, unless it has died.
    let _ = writeln!(io::stdout());

    let log = Mutex::new(log);
    let (output, errors) = (child.stdout.take().map(OwnedFd::from), child.stderr.take().map(OwnedFd::from));
    let copying = futures_util::future::join(copy(output, "stdout", &log), copy(errors, "stderr", &log));
    let mut copying = std::pin::pin!(futures_util::future::maybe_done(copying));
    let mut copied = false;
    let code = loop {
        // Until it is reaped, the command's number cannot pass to another process.
        tokio::select! {
            _ = terminate.recv() => { let _ = process::kill_process(command, Signal::TERM); }
            _ = kill.recv() => { let _ = process::kill_process(command, Signal::KILL); }
            _ = child_ended.recv() => if let Some(code) = reap(command) { break code },
            () = &mut copying, if !copied => copied = true,
        }
    };
    let exit = Exit::now(code);
    let clearing_up = futures_util::future::join(end_descendants(command, child_ended), copying);
    let _ = tokio::time::timeout(CLEAR_UP_TIMEOUT, clearing_up).await;
    Ok(exit)
}

async fn copy(pipe: Option<OwnedFd>, stream: &str, log: &Mutex<logs::Writer>) {
    let Some(Ok(mut pipe)) = pipe.map(pipe::Receiver::from_owned_fd) else { return };
    let mut output = Vec::with_capacity(READ_BYTES);
    while pipe.read_buf(&mut output).await.is_ok_and(|length| length > 0) {
        // A full disk costs log lines, and does not block the command.
        let _ = log.lock().await.write(stream, &output);
        output.clear();
    }
}

/// Collects the children that have ended, and gives the command's exit code if it is among them.
fn reap(command: Pid) -> Option<i32> {
    let ended = std::iter::from_fn(|| process::wait(WaitOptions::NOHANG).ok().flatten());
    let (_, status) = ended.filter(|(pid, _)| *pid == command).last()?;
    status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal))
}

/// Those that left the command's group become this process's children as their parents die.
async fn end_descendants(group: Pid, mut child_ended: unix::Signal) {
    let _ = process::kill_process_group(group, Signal::KILL);
    while let Ok(ended) = process::wait(WaitOptions::NOHANG) {
        if ended.is_none() {
            let all = names_in(Path::new("/proc")).unwrap_or_default().into_iter().filter_map(|name| name.parse().ok());
            let children = all.filter(|pid| Stat::of(*pid).is_some_and(|stat| stat.parent == std::process::id()));
            for child in children.filter_map(record::pid) {
                let _ = process::kill_process(child, Signal::KILL);
            }
            child_ended.recv().await;
        }
    }
}
