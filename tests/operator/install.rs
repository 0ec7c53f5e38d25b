//! The tarball and the Debian package, unpacked and used far from the checkout.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use muster_testkit::until;
use xtask::{dist, output};

use crate::Running;
use crate::support::MUSTER;

#[tokio::test]
#[ignore = "needs dpkg, tar and man"]
async fn each_package_runs_the_example_by_itself() {
    let folder = tempfile::tempdir().unwrap();
    let (out, local, root) = (folder.path().join("out"), folder.path().join("local"), folder.path().join("root"));
    dist::run(&dist::Args { binary: Some(MUSTER.into()), out: Some(out.clone()) }).unwrap();
    let made = |ending: &str| -> PathBuf {
        fs::read_dir(&out)
            .unwrap()
            .map(|it| it.unwrap().path())
            .find(|it| it.to_str().unwrap().ends_with(ending))
            .unwrap()
    };
    fs::create_dir(&local).unwrap();
    output(Command::new("tar").arg("-xf").arg(made(".tar.gz")).arg("--strip-components=1").current_dir(&local))
        .unwrap();
    output(Command::new("dpkg-deb").arg("--extract").arg(made(".deb")).arg(&root)).unwrap();
    assert!(
        output(Command::new("dpkg-deb").arg("--field").arg(made(".deb")).arg("Depends"))
            .unwrap()
            .starts_with("libc6 (>= 2.")
    );
    try_out(&local, "/usr/local").await;
    try_out(&root.join("usr"), "/usr").await;
}

async fn try_out(folder: &Path, prefix: &str) {
    let read = |path: &str| fs::read_to_string(folder.join(path)).unwrap();
    assert!(read("lib/systemd/system/muster-node.service").contains(&format!("ExecStart={prefix}/bin/muster join")));
    assert!(
        read("share/doc/muster/copyright").contains("Apache License")
            && read("share/doc/muster/THIRD-PARTY").contains("\ntokio 1.")
    );
    let page = output(Command::new("man").args(["-l", "share/man/man1/muster-why.1.gz"]).current_dir(folder)).unwrap();
    assert!(page.contains("muster why node/"), "{page}");
    let complete = "source share/bash-completion/completions/muster; COMP_WORDS=(muster doc) COMP_CWORD=1; _muster muster doc muster; echo $COMPREPLY";
    assert_eq!(output(Command::new("bash").args(["-c", complete]).current_dir(folder)).unwrap(), "doctor");

    let muster = |line: &str| {
        let mut command = Command::new(folder.join("bin/muster"));
        command.args(line.split(' ')).current_dir(folder).env_remove("KUBECONFIG");
        command
    };
    let mut up = muster("up --port 0 --runtime process -f share/doc/muster/examples/hello.yaml");
    let _up = Running(up.stdout(File::create(folder.join("up.log")).unwrap()).spawn().unwrap());
    let status = async || output(&mut muster("status")).map_err(|error| (error.to_string(), read("up.log")));
    until("three Ready replicas", status, |screen| screen.as_ref().is_ok_and(|screen| screen.contains("3/3")))
        .await
        .unwrap();
}
