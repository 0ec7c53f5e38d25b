//! An etcd cluster from the `etcd` on the PATH.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Command};

use muster_rpc::{Authority, Identity, Service};
use tempfile::TempDir;

use crate::{Signal, free_port, signal};

pub struct Etcd {
    dir: TempDir,
    members: Vec<Member>,
    tls: bool,
}

struct Member {
    client_url: String,
    peer_url: String,
    process: Option<Child>,
}

impl Etcd {
    /// Starts the members without waiting for them. With `tls`, clients need a certificate.
    pub fn start(count: usize, tls: bool) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let authority = Authority::load_or_create(&dir.path().join("ca")).unwrap();
        authority
            .issue(&Service::Store.identity(), &["127.0.0.1".into()])
            .unwrap()
            .save(&dir.path().join("server"))
            .unwrap();
        authority.issue(&Identity::new("client", &[]), &[]).unwrap().save(&dir.path().join("client")).unwrap();
        let member = |_| {
            let client_url = format!("{}://127.0.0.1:{}", if tls { "https" } else { "http" }, free_port());
            Member { client_url, peer_url: format!("http://127.0.0.1:{}", free_port()), process: None }
        };
        let mut etcd = Self { dir, members: (0..count).map(member).collect(), tls };
        (0..count).for_each(|index| etcd.revive(index));
        etcd
    }

    pub fn urls(&self) -> Vec<String> {
        self.members.iter().map(|member| member.client_url.clone()).collect()
    }

    /// The flags that lead Muster here.
    pub fn flags(&self) -> Vec<String> {
        let mut flags = vec![format!("--etcd={}", self.urls().join(","))];
        if self.tls {
            let files = [("cafile", "ca.crt"), ("certfile", "tls.crt"), ("keyfile", "tls.key")];
            flags.extend(
                files.map(|(flag, file)| format!("--etcd-{flag}={}", self.path("client").join(file).display())),
            );
        }
        flags
    }

    pub fn kill(&mut self, index: usize) {
        if let Some(mut process) = self.members[index].process.take() {
            process.kill().unwrap();
            process.wait().unwrap();
        }
    }

    /// Such as `STOP` and `CONT`.
    pub fn signal(&self, index: usize, with: Signal) {
        signal(self.members[index].process.as_ref().expect("a running member").id(), with);
    }

    /// Starts a member, on the data that it had.
    pub fn revive(&mut self, index: usize) {
        let peers: Vec<_> =
            self.members.iter().enumerate().map(|(index, member)| format!("m{index}={}", member.peer_url)).collect();
        let Member { client_url, peer_url, .. } = &self.members[index];
        let mut command = Command::new("etcd");
        command.args(["--name", &format!("m{index}"), "--initial-cluster", &peers.join(",")]);
        command.args(["--listen-client-urls", client_url, "--advertise-client-urls", client_url]);
        command.args(["--listen-peer-urls", peer_url, "--initial-advertise-peer-urls", peer_url]);
        command.arg("--data-dir").arg(self.path(&format!("m{index}")));
        if self.tls {
            for (flag, file) in [("--trusted-ca-file", "ca.crt"), ("--cert-file", "tls.crt"), ("--key-file", "tls.key")]
            {
                command.arg(flag).arg(self.path("server").join(file));
            }
            command.arg("--client-cert-auth");
        }
        let log = File::options().append(true).create(true).open(self.path("log")).unwrap();
        self.members[index].process =
            Some(command.stdout(log.try_clone().unwrap()).stderr(log).spawn().expect("etcd on the PATH"));
    }

    fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }
}

impl Drop for Etcd {
    fn drop(&mut self) {
        (0..self.members.len()).for_each(|index| self.kill(index));
        if std::thread::panicking() {
            let log = fs::read_to_string(self.path("log")).unwrap_or_default();
            eprintln!("--- etcd\n{}", &log[log.floor_char_boundary(log.len().saturating_sub(2000))..]);
        }
    }
}
