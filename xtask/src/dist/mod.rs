//! `cargo xtask dist`. The tarball is laid out for `/usr/local`, and the package for `/usr`.

mod notices;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::{output, release_binary, workspace};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const UNITS: [&str; 2] = ["muster-node.service", "muster-server.service"];
/// What a node needs for containers. A control plane needs none of them.
const RECOMMENDED: &str = "containerd, containernetworking-plugins, iptables, nftables, runc";

#[derive(clap::Args)]
pub struct Args {
    /// The binary to pack [default: a release build]
    #[arg(long, value_name = "FILE")]
    pub binary: Option<PathBuf>,
    /// The folder that gets both [default: target/dist]
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
}

pub fn run(args: &Args) -> Result<()> {
    let binary = args.binary.as_ref().map_or_else(release_binary, |given| Ok(std::path::absolute(given)?))?;
    let out = args.out.clone().unwrap_or_else(|| workspace().join("target/dist"));
    fs::create_dir_all(&out).with_context(|| format!("cannot make {}", out.display()))?;
    let (stage, notices) = (tempfile::tempdir()?, notices::gather()?);

    let name = format!("muster-{VERSION}-{}-linux", std::env::consts::ARCH);
    lay_out(&stage.path().join(&name), "/usr/local", &binary, &notices)?;
    let tarball = out.join(format!("{name}.tar.gz"));
    let mut tar = Command::new("tar");
    output(
        tar.args(["--owner=0", "--group=0", "--sort=name", "-czf"]).arg(&tarball).arg("-C").arg(stage.path()).arg(name),
    )?;
    println!("{}", tarball.display());

    let root = stage.path().join("package");
    lay_out(&root.join("usr"), "/usr", &binary, &notices)?;
    println!("{}", package(&root, &binary, &out).context("cannot make the Debian package")?.display());
    Ok(())
}

/// Fills `folder` with what is to be installed under `prefix`.
fn lay_out(folder: &Path, prefix: &str, binary: &Path, notices: &str) -> Result<()> {
    let read = |path: &Path| fs::read(path).with_context(|| format!("cannot read {}", path.display()));
    let put = |path: &str, bytes: &[u8]| write(&folder.join(path), bytes);
    put("bin/muster", &read(binary)?)?;
    for unit in UNITS {
        let text = String::from_utf8(read(&workspace().join("packaging").join(unit))?)?;
        put(
            &format!("lib/systemd/system/{unit}"),
            text.replace("/usr/local/bin/", &format!("{prefix}/bin/")).as_bytes(),
        )?;
    }
    // Debian's zsh looks in another folder under /usr than zsh does under /usr/local.
    let zsh = if prefix == "/usr" { "zsh/vendor-completions/_muster" } else { "zsh/site-functions/_muster" };
    let shells = [
        ("bash", "bash-completion/completions/muster"),
        ("fish", "fish/vendor_completions.d/muster.fish"),
        ("zsh", zsh),
    ];
    let muster = || {
        let mut command = Command::new(binary);
        // A MUSTER_OUTPUT of the builder's must not change what is packed.
        command.env_clear();
        command
    };
    for (shell, path) in shells {
        put(&format!("share/{path}"), (output(muster().args(["completions", shell]))? + "\n").as_bytes())?;
    }
    let pages = folder.join("share/man/man1");
    fs::create_dir_all(&pages)?;
    output(muster().arg("man").arg(&pages))?;
    output(Command::new("gzip").arg("-9nr").arg(&pages))?;
    for (from, to) in
        [("LICENSE", "copyright"), ("README.md", "README.md"), ("examples/hello.yaml", "examples/hello.yaml")]
    {
        put(&format!("share/doc/muster/{to}"), &read(&workspace().join(from))?)?;
    }
    put("share/doc/muster/THIRD-PARTY", notices.as_bytes())?;
    output(Command::new("chmod").arg("755").arg(folder.join("bin/muster")))?;
    open_to_all(folder)
}

fn package(root: &Path, binary: &Path, out: &Path) -> Result<PathBuf> {
    let architecture = output(Command::new("dpkg").arg("--print-architecture"))?;
    let libc = newest_glibc(&fs::read(binary)?).map(|minor| format!("Depends: libc6 (>= 2.{minor}), libgcc-s1\n"));
    let size = output(Command::new("du").args(["-sk", "--apparent-size", "usr"]).current_dir(root))?;
    let control = format!(
        "Package: muster\nVersion: {VERSION}\nArchitecture: {architecture}\nMaintainer: The Muster project\n\
         Installed-Size: {}\nSection: admin\nPriority: optional\n{}Recommends: {RECOMMENDED}\n\
         Description: small, fast cluster orchestrator that speaks the Kubernetes API\n \
         It keeps containers running across 1 to 500 machines. Installing it starts nothing.\n",
        size.split_whitespace().next().unwrap_or_default(),
        libc.unwrap_or_default(),
    );
    write(&root.join("DEBIAN/control"), control.as_bytes())?;
    open_to_all(root)?;
    let file = out.join(format!("muster_{VERSION}_{architecture}.deb"));
    output(Command::new("dpkg-deb").args(["--root-owner-group", "-Zgzip", "--build"]).arg(root).arg(&file))?;
    Ok(file)
}

/// The minor version of the latest glibc whose symbols the binary names.
fn newest_glibc(binary: &[u8]) -> Option<u32> {
    let names = binary.split(|byte| *byte == 0).filter_map(|name| str::from_utf8(name.strip_prefix(b"GLIBC_2.")?).ok());
    names.filter_map(|rest| rest.split('.').next()?.parse().ok()).max()
}

fn write(file: &Path, bytes: &[u8]) -> Result<()> {
    file.parent().map(fs::create_dir_all).transpose()?;
    fs::write(file, bytes).with_context(|| format!("cannot write {}", file.display()))
}

/// Whatever the builder's umask is.
fn open_to_all(folder: &Path) -> Result<()> {
    output(Command::new("chmod").args(["-R", "u=rwX,go=rX"]).arg(folder)).map(drop)
}
