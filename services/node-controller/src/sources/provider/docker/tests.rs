use std::process::Command;

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpListener;

use super::super::tests::list;
use super::*;

/// The list from a daemon that gives this answer over TCP, and the request's first line.
async fn answered_with(status: &str, body: &str) -> (Result<Vec<Machine>, String>, String) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let settings = format!("{{host: 'tcp://{}', label: 'a=b&c', network: back}}", listener.local_addr().unwrap());
    let serve = async {
        let (mut stream, mut head) = (BufReader::new(listener.accept().await.unwrap().0), String::new());
        while !head.ends_with("\r\n\r\n") {
            assert_ne!(stream.read_line(&mut head).await.unwrap(), 0);
        }
        let answer = format!("HTTP/1.1 {status}\r\nContent-Length: {}\r\n\r\n{body}", body.len());
        stream.write_all(answer.as_bytes()).await.unwrap();
        head.lines().next().unwrap().to_owned()
    };
    tokio::join!(list("docker", &settings), serve)
}

#[tokio::test]
async fn a_daemon_is_asked_over_tcp_and_its_failures_are_errors() {
    let networks = json!({"Networks": {"front": {"IPAddress": "192.0.2.1"}, "back": {"IPAddress": "192.0.2.2"}}});
    let body = json!([{"Id": "1", "Names": ["/db/alias", "/my_node"], "Labels": null, "NetworkSettings": networks}]);
    let (machines, request) = answered_with("200 OK", &body.to_string()).await;
    let expected = Machine { name: "my-node".into(), id: Some("1".into()), ..Machine::at("192.0.2.2") };
    assert_eq!(machines.unwrap(), [expected]);
    assert_eq!(request, "GET /containers/json?all=true&filters=%7B%22label%22%3A%5B%22a%3Db%26c%22%5D%7D HTTP/1.1");

    assert!(answered_with("500 Failed", "[]").await.0.unwrap_err().contains("500"));
    assert!(answered_with("200 OK", "<html>").await.0.unwrap_err().contains("no list of containers"));
}

/// An image, a network and containers that are all named after it. Dropping it removes them.
struct Yard(String);

impl Yard {
    fn new() -> Self {
        let (yard, folder) = (Self(format!("muster-test-{:x}", fastrand::u64(..))), tempfile::tempdir().unwrap());
        let archive = folder.path().join("image.tar");
        assert!(
            Command::new("tar").arg("-chf").arg(&archive).args(["-C", "/bin", "busybox"]).status().unwrap().success()
        );
        yard.docker(&format!("import {} @", archive.display()));
        yard.docker("network create --internal @");
        yard
    }

    /// `@` stands for the yard's name.
    fn command(&self, words: &str) -> Command {
        let mut command = Command::new("docker");
        command.args(["--host", &Settings::default().host]).args(words.replace('@', &self.0).split(' '));
        command
    }

    fn docker(&self, words: &str) -> String {
        let output = self.command(words).output().unwrap();
        assert!(output.status.success(), "{words}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap().trim().into()
    }

    fn run(&self, flags: &str) -> String {
        self.docker(&format!("run --detach --network @ {flags} @ /busybox sleep 600"))
    }

    async fn machines(&self, more: &str) -> Vec<Machine> {
        let mut machines = list("docker", &format!("label: muster.io/node={}\n{more}", self.0)).await.unwrap();
        machines.sort_by(|one, other| one.name.cmp(&other.name));
        machines
    }
}

impl Drop for Yard {
    fn drop(&mut self) {
        for words in ["rm --force @_a @_b @_c", "network rm @", "image rm @"] {
            let _ = self.command(words).output();
        }
    }
}

#[tokio::test]
#[ignore = "needs Docker and a static busybox"]
async fn labelled_containers_are_listed_until_they_are_removed() {
    let yard = Yard::new();
    let id = yard.run("--name @_a --label muster.io/node=@");
    yard.run("--name @_b --label muster.io/node=@ --label muster.io/node-name=second");
    yard.run("--name @_c --label muster.io/node=@-other");
    let address = yard.docker("inspect --format {{range.NetworkSettings.Networks}}{{.IPAddress}}{{end}} @_a");
    let first = Machine { name: format!("{}-a", yard.0), id: Some(id), ..Machine::at(&address) };
    let machines = yard.machines("").await;
    assert_eq!((machines.len(), &machines[0], &*machines[1].name), (2, &first, "second"));

    yard.docker("stop -t 0 @_b");
    assert_eq!(yard.machines("").await[1].addresses, []);
    assert_eq!(yard.machines("runningOnly: true").await, std::slice::from_ref(&first));
    yard.docker("rm @_b");
    assert_eq!(yard.machines("").await, [first]);
}
