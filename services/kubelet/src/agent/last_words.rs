//! Termination messages: what a container leaves in a file, or else the end of its log.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;

use k8s_openapi::api::core::v1::Pod;

use super::worker::Worker;
use crate::logs::{Reader, Selection};
use crate::pod::history;
use crate::pod::spec::PodExt;
use crate::runtime::{Observed, PodFolders, State};
use crate::support::{blocking, if_present};

/// All four are Kubernetes' limits.
const MAX_MESSAGE_BYTES: usize = 4096;
const MAX_POD_BYTES: usize = 12 << 10;
const MAX_LOG_BYTES: usize = 2048;
const MAX_LOG_LINES: u64 = 80;

impl Worker {
    /// Completes the message of each run that has exited. Its files are read once, as the stored status then has it.
    pub async fn add_last_words(&mut self, pod: &Pod, seen: &mut Observed) {
        for run in &mut seen.runs {
            let State::Exited(exit) = &mut run.state else { continue };
            let Some(log) = self.agent.runtime.log_file(&self.uid, &run.container, run.attempt) else { continue };
            let (current, last) = history::recorded(pod, &run.container);
            let stored = current.iter().chain(&last).filter(|each| each.id == run.id).find_map(|each| each.exit());
            if let Some(known) = self.last_words.get(&run.id).or(stored.map(|exit| &exit.message)) {
                exit.message.clone_from(known);
                continue;
            }
            let Some((_, container)) = pod.containers().find(|(_, each)| each.name == run.container) else { continue };
            let may_use_log =
                exit.code != 0 && container.termination_message_policy.as_deref() == Some("FallbackToLogsOnError");
            let limit = MAX_MESSAGE_BYTES.min(MAX_POD_BYTES / pod.containers().count());
            let words = blocking(move || Ok(read(&log, may_use_log, limit)?)).await;
            let words = words.unwrap_or_else(|error| format!("Error on reading termination message: {error:#}"));
            if !words.is_empty() {
                exit.message = if exit.message.is_empty() { words } else { format!("{}: {words}", exit.message) };
            }
            self.last_words.insert(run.id.clone(), exit.message.clone());
        }
    }
}

fn read(log: &Path, may_use_log: bool, limit: usize) -> io::Result<String> {
    let mut end = Vec::new();
    if let Some(mut file) = if_present(File::open(PodFolders::message_file(log)))? {
        file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(limit as u64)))?;
        file.take(limit as u64).read_to_end(&mut end)?;
    }
    if end.is_empty() && may_use_log {
        let mut reader = Reader::open(log, Selection { tail_lines: Some(MAX_LOG_LINES), ..Selection::default() })?;
        while let Some(piece) = reader.next_piece()? {
            end.extend(piece);
            end.drain(..end.len().saturating_sub(MAX_LOG_BYTES.min(limit)));
        }
    }
    Ok(String::from_utf8_lossy(&end).into())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::folder_with;

    #[test]
    fn the_end_of_the_file_comes_before_the_end_of_the_log() {
        let log: String = (1..=100).map(|number| format!("2026-01-01T00:00:01Z stdout F {number}\n")).collect();
        let folder = folder_with(&[("0.log", &log), ("0.message", "a long goodbye"), ("1.log", &log)]);
        let words = |name, may_use_log, limit| read(&folder.path().join(name), may_use_log, limit).unwrap();
        assert_eq!(
            [words("0.log", true, 7), words("1.log", false, 7), words("1.log", true, 7)],
            ["goodbye", "", "99\n100\n"]
        );
        assert!(words("1.log", true, MAX_MESSAGE_BYTES).starts_with("21\n"));
    }
}
