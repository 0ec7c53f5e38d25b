//! Runs the machine's own tools.

use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

/// Far longer than loading the rules of the largest cluster takes.
const DEADLINE: Duration = Duration::from_secs(60);
/// Searched after `PATH`, from which a user's shell or `sudo` may leave them out.
const SYSTEM_FOLDERS: [&str; 3] = ["/usr/local/sbin", "/usr/sbin", "/sbin"];
/// `nft` quotes the line at fault, which may list thousands of elements.
const MAX_COMPLAINT_CHARS: usize = 300;

pub fn find(name: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let own = std::env::split_paths(&path).filter(|folder| folder.is_absolute());
    own.chain(SYSTEM_FOLDERS.map(PathBuf::from)).map(|folder| folder.join(name)).find(|file| file.is_file())
}

/// Its standard output, if it succeeds.
pub async fn run(name: &str, arguments: &[&str], input: &str) -> Result<String> {
    let mut command = Command::new(find(name).with_context(|| format!("{name} is not installed"))?);
    command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    let mut child = command.spawn().with_context(|| format!("cannot start {name}"))?;
    let pipe = child.stdin.take();
    let feed = async move {
        if let Some(mut pipe) = pipe {
            // A program that stops reading says why.
            let _ = pipe.write_all(input.as_bytes()).await;
        }
    };
    let ended = tokio::time::timeout(DEADLINE, async { tokio::join!(feed, child.wait_with_output()).1 }).await;
    let output = ended.with_context(|| format!("{name} hangs"))?.with_context(|| format!("cannot wait for {name}"))?;
    if !output.status.success() {
        bail!("{name} failed: {}", complaint(&output.stderr));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// The start of a program's error output, as one line.
pub fn complaint(stderr: &[u8]) -> String {
    let text = String::from_utf8_lossy(stderr);
    let words: Vec<_> = text.lines().take(2).flat_map(str::split_whitespace).collect();
    words.join(" ").chars().take(MAX_COMPLAINT_CHARS).collect()
}
