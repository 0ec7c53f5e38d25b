//! The manual: its commands work, its links lead somewhere, and its tables follow from the code.

#![cfg(test)]

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use muster_testkit::{Signal, eventually, isolated, signal};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");
const README: &str = include_str!("../README.md");
const COMPATIBILITY: &str = include_str!("../docs/compatibility.md");

#[test]
fn the_compatibility_page_lists_every_kind() {
    for kind in muster_kinds::all() {
        assert!(COMPATIBILITY.contains(&format!("\n| {} |", kind.kind)), "{}", kind.kind);
    }
}

#[test]
fn the_compatibility_page_ends_with_the_fields_that_draw_a_warning() {
    let row = |field: &muster_kinds::UnheededField| {
        format!("| {} | `{}` | {} |\n", field.kind, field.path, field.consequence)
    };
    let table: String = muster_kinds::unheeded_fields().map(row).collect();
    assert!(
        COMPATIBILITY.ends_with(&format!("|---|---|---|\n{table}")),
        "the last table should have these rows:\n{table}"
    );
}

#[test]
fn the_readme_lists_every_page_and_every_link_leads_somewhere() {
    let files = fs::read_dir(Path::new(ROOT).join("docs")).unwrap().map(|entry| entry.unwrap().path());
    let pages = Vec::from_iter(files.filter(|file| file.extension().is_some_and(|ending| ending == "md")));
    for page in &pages {
        assert!(README.contains(&format!("(docs/{})", page.file_name().unwrap().display())), "{}", page.display());
    }
    for page in pages.iter().chain([&Path::new(ROOT).join("README.md")]) {
        let text = fs::read_to_string(page).unwrap();
        for link in
            text.split("](").skip(1).map(|rest| rest.split(')').next().unwrap()).filter(|it| !it.contains("://"))
        {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target: PathBuf = if file.is_empty() { page.clone() } else { page.parent().unwrap().join(file) };
            assert!(
                target.exists() && (anchor.is_empty() || anchors(&target).contains(&anchor.into())),
                "{}: {link}",
                page.display()
            );
        }
    }
}

fn anchors(page: &Path) -> Vec<String> {
    let anchor = |heading: &str| {
        let kept = heading.trim().chars().filter(|each| each.is_alphanumeric() || " -_".contains(*each));
        String::from_iter(kept).to_lowercase().replace(' ', "-")
    };
    let text = fs::read_to_string(page).unwrap();
    text.lines().filter(|line| line.starts_with('#')).map(|line| anchor(line.trim_start_matches('#'))).collect()
}

fn shell_blocks(page: &str) -> impl Iterator<Item = &str> {
    page.split("```sh\n").skip(1).map(|rest| rest.split("```").next().unwrap())
}

#[tokio::test]
#[ignore = "needs root, kubectl, grpcurl and jq, and builds everything again"]
async fn the_commands_of_the_readme_and_the_grpc_page_work() {
    isolated("the_commands_of_the_readme_and_the_grpc_page_work", async {
        // Cargo finds the checkout from a folder inside it, and the cluster's files stay out of the way.
        let folder = Path::new(ROOT).join("target/manual");
        fs::create_dir_all(folder.join(".cargo")).unwrap();
        fs::write(folder.join(".cargo/config.toml"), include_str!("../.ci/unoptimized.toml")).unwrap();
        let _ = fs::remove_dir_all(folder.join(".muster"));
        let _ = std::os::unix::fs::symlink("../../examples", folder.join("examples"));
        let shell = |script: &str| {
            let mut bash = Command::new("bash");
            bash.args(["-euo", "pipefail", "-c", script]).current_dir(&folder).env_remove("KUBECONFIG");
            bash.env("CARGO_TARGET_DIR", "target").env("CARGO_NET_OFFLINE", "true").env("KUBECACHEDIR", "cache");
            bash
        };
        let mut blocks = shell_blocks(README);
        let mut up = shell(&format!("exec {}", blocks.next().unwrap())).stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = std::io::BufRead::lines(std::io::BufReader::new(up.stdout.take().unwrap())).map(Result::unwrap);
        let said = Vec::from_iter(lines.by_ref().take_while(|line| !line.starts_with("Ctrl-C")));
        assert!(said.iter().any(|line| line.starts_with("pod/web-") && line.ends_with("(3/3)")), "{said:#?}");

        // The controller counts its pods a moment after they are Ready.
        eventually("health", async || xtask::output(&mut shell("target/release/muster status"))).await;
        let tests = blocks.next().unwrap().trim();
        assert!(include_str!("../.ci/run").contains(&format!("  {tests} ||")), "CI should run `{tests}` itself");
        for script in [String::from_iter(blocks), shell_blocks(include_str!("../docs/grpc.md")).collect()] {
            assert!(xtask::output(&mut shell(&script)).unwrap().contains("node-1"));
        }
        signal(up.id(), Signal::INT);
        assert!(up.wait().unwrap().success());
    })
    .await;
}
