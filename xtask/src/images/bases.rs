//! What each local base holds, and which package each program comes from.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::output;
use super::tree::Tree;

/// Where Debian and the plugins' own releases put them.
const CNI_FOLDERS: [&str; 2] = ["/usr/lib/cni", "/opt/cni/bin"];

/// A program's name, and the Debian package that has it.
#[derive(Clone, Copy)]
pub struct Program(&'static str, &'static str);

pub const DOCKER: Program = Program("docker", "docker.io");
const BUSYBOX: Program = Program("busybox", "busybox-static");
const IPTABLES: Program = Program("xtables-nft-multi", "iptables");
const TINI: Program = Program("tini", "tini");
const ETCD: [Program; 2] = [Program("etcd", "etcd-server"), Program("etcdctl", "etcd-client")];
/// The same as the Dockerfile installs on a public base.
const NODE: [Program; 8] = [
    Program("containerd", "containerd"),
    Program("containerd-shim-runc-v2", "containerd"),
    Program("ctr", "containerd"),
    Program("ip", "iproute2"),
    Program("mount", "mount"),
    Program("nft", "nftables"),
    Program("runc", "runc"),
    TINI,
];
const CNI_PLUGINS: [Program; 4] = [
    Program("bridge", "containernetworking-plugins"),
    Program("host-local", "containernetworking-plugins"),
    Program("loopback", "containernetworking-plugins"),
    Program("portmap", "containernetworking-plugins"),
];
/// For pulls from registries. A machine may lack it.
const TRUSTED_ROOTS: &str = "/etc/ssl/certs/ca-certificates.crt";

impl Program {
    pub fn find(self) -> Result<PathBuf> {
        let Self(name, package) = self;
        // iproute2 has a `bridge` too.
        let found =
            if package == CNI_PLUGINS[0].1 { find_in(CNI_FOLDERS.map(PathBuf::from), name) } else { search(name) };
        found.with_context(|| format!("{name} is not installed: Debian's package {package} has it"))
    }
}

fn search(name: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    find_in(std::env::split_paths(&path).chain(["/usr/sbin".into()]), name)
}

fn find_in(folders: impl IntoIterator<Item = PathBuf>, name: &str) -> Option<PathBuf> {
    folders.into_iter().map(|folder| folder.join(name)).find(|file| file.is_file())
}

/// Names everything that is missing at once.
pub fn check_installed() -> Result<()> {
    check([BUSYBOX, IPTABLES].into_iter().chain(ETCD).chain(NODE).chain(CNI_PLUGINS))
}

fn check(programs: impl IntoIterator<Item = Program>) -> Result<()> {
    let missing = programs.into_iter().filter(|program| program.find().is_err());
    let (names, packages): (Vec<_>, BTreeSet<_>) = missing.map(|Program(name, package)| (name, package)).unzip();
    let packages = Vec::from_iter(packages).join(" ");
    ensure!(names.is_empty(), "not installed: {}. On Debian, run: apt-get install {packages}", names.join(", "));
    Ok(())
}

pub struct Base {
    /// As in the Dockerfile's `NAME_BASE`.
    pub name: &'static str,
    pub tree: Tree,
    /// Dockerfile instructions.
    pub settings: Vec<&'static str>,
}

impl Base {
    fn new(name: &'static str) -> Self {
        let mut tree = Tree::default();
        tree.folder("/tmp", 0o1777);
        tree.text("/etc/passwd", "root:x:0:0::/root:/bin/sh\nnonroot:x:65532:65532::/:/sbin/nologin\n");
        tree.text("/etc/group", "root:x:0:\nnonroot:x:65532:\n");
        tree.text("/etc/nsswitch.conf", "hosts: files dns\n");
        Self { name, tree, settings: vec!["ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin:/bin"] }
    }

    fn install(&mut self, programs: &[Program], folder: &str) -> Result<()> {
        programs.iter().try_for_each(|program| self.tree.program(&program.find()?, Path::new(folder).join(program.0)))
    }

    /// A shell and the usual commands, in `/bin`.
    fn install_busybox(&mut self) -> Result<()> {
        for applet in output(Command::new(BUSYBOX.find()?).arg("--list"))?.lines() {
            self.tree.link(Path::new("/bin").join(applet), "busybox");
        }
        self.install(&[BUSYBOX], "/bin")
    }
}

/// In the place of a Rust toolchain, what it would have built.
pub fn build(muster: &Path) -> Result<Base> {
    let mut base = Base::new("build");
    base.install_busybox()?;
    base.tree.copy(muster, "/out/bin/muster");
    Ok(base)
}

pub fn service(muster: &Path) -> Result<Base> {
    let mut base = Base::new("service");
    base.tree.libraries_of(muster)?;
    Ok(base)
}

pub fn node(muster: &Path) -> Result<Base> {
    let mut base = Base::new("node");
    base.tree.libraries_of(muster)?;
    if Path::new(TRUSTED_ROOTS).exists() {
        base.tree.copy(TRUSTED_ROOTS, TRUSTED_ROOTS);
    }
    base.install_busybox()?;
    base.install(&NODE, "/usr/bin")?;
    base.install(&CNI_PLUGINS, "/usr/lib/cni")?;
    base.install(&[IPTABLES], "/usr/sbin")?;
    for name in ["iptables", "iptables-restore", "iptables-save", "ip6tables"] {
        base.tree.link(Path::new("/usr/sbin").join(name), IPTABLES.0);
    }
    for extension in iptables_extensions()? {
        base.tree.program(&extension, &extension)?;
    }
    base.tree.text("/etc/protocols", "icmp 1 ICMP\ntcp 6 TCP\nudp 17 UDP\nsctp 132 SCTP\n");
    base.tree.link("/var/run", "/run");
    Ok(base)
}

/// iptables loads one for each kind of match and target in the rules of host ports.
fn iptables_extensions() -> Result<Vec<PathBuf>> {
    let folder = format!("/usr/lib/{}-linux-gnu/xtables", std::env::consts::ARCH);
    let entries = fs::read_dir(&folder).with_context(|| format!("cannot read {folder}, from Debian's iptables"))?;
    entries.map(|entry| Ok(entry?.path())).collect()
}

pub fn etcd() -> Result<Base> {
    let mut base = Base::new("etcd");
    base.install(&ETCD, "/usr/local/bin")?;
    Ok(base)
}

pub fn jaeger() -> Result<Base> {
    let found = search("jaeger-all-in-one");
    let found = found.context("jaeger-all-in-one is not installed: conda-forge's package of that name has it")?;
    let mut base = Base::new("jaeger");
    // For the health check's wget.
    base.install_busybox()?;
    base.tree.program(&found, "/usr/local/bin/jaeger-all-in-one")?;
    base.settings.push("USER 65532:65532");
    if output(Command::new(&found).arg("--help"))?.contains("--collector.otlp") {
        base.settings.push(r#"ENTRYPOINT ["jaeger-all-in-one"]"#);
    } else {
        base.install(&[TINI], "/usr/bin")?;
        base.tree.program(&std::env::current_exe()?, "/usr/local/bin/xtask")?;
        base.settings.push(r#"ENTRYPOINT ["tini", "--", "xtask", "relay"]"#);
    }
    Ok(base)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn missing_programs_are_named_together_with_their_packages() {
        let programs = [Program("absent-a", "one"), Program("sh", "dash"), Program("absent-b", "one")];
        let refusal = check(programs).unwrap_err().to_string();
        assert_eq!(refusal, "not installed: absent-a, absent-b. On Debian, run: apt-get install one");
    }
}
