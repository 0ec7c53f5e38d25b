//! What `--help` ends with. The client's commands and `up` keep theirs beside their flags.

pub const MUSTER: &str = "\
A flag that is not given is taken from its variable, such as MUSTER_DATA_DIR for --data-dir, or else from --config.

Examples:
  muster up -f examples/hello.yaml
  muster status
  muster ui";

pub const SERVER: &str = "\
A port of 0 is a free one. SIGTERM leaves this machine's pods running, and SIGUSR1 stops them.

Examples:
  muster server --node
  muster server --advertise-address 192.0.2.10 --tls-san api.example.com";

pub const JOIN: &str = "\
SIGTERM leaves the pods running, for the next start to adopt. `muster leave` stops them.

Examples:
  muster join https://192.0.2.10:6444 --token-file /etc/muster/token
  muster join";

pub const LEAVE: &str = "\
Examples:
  muster leave
  muster leave --data-dir /srv/muster";

pub const TOKEN: &str = "\
Examples:
  muster token
  muster token --ttl 10m > token";

pub const BACKUP: &str = "\
The file holds every object, but not the cluster's certificate authority: save pki/ca too.

Examples:
  muster backup cluster.backup
  muster backup - | gzip > cluster.backup.gz";

pub const RESTORE: &str = "\
Objects that the backup does not hold are removed, and such pods are stopped.

Examples:
  muster restore cluster.backup --check
  muster restore cluster.backup
  zcat cluster.backup.gz | muster restore - --yes";

pub const DOCTOR: &str = "\
It leaves the machine as it finds it. Exit code: 0 if nothing has failed, and 3 otherwise.

Examples:
  muster doctor
  muster doctor https://192.0.2.10:6444
  muster doctor --role server -o json";

pub const COMPLETIONS: &str = "\
Examples:
  muster completions bash > ~/.local/share/bash-completion/completions/muster
  muster completions fish > ~/.config/fish/completions/muster.fish";

pub const HEALTH: &str = "\
Examples:
  muster health 127.0.0.1:10250 --credentials /var/lib/muster/node/pki/kubelet";

pub const BOOTSTRAP: &str = "\
Examples:
  muster bootstrap --pki-dir /pki --client-dir client --owner-of . --server https://127.0.0.1:7443";

pub const STORE: &str = "\
Examples:
  muster store --listen 0.0.0.0:7000 --credentials /pki --data-dir /data
  muster store --listen 0.0.0.0:7000 --credentials /pki --etcd http://etcd:2379";

pub const GATEWAY: &str = "\
Examples:
  muster gateway --listen 0.0.0.0:7000 --credentials /pki --store store:7000 --https-listen 0.0.0.0:6443";

pub const NODE_CONTROLLER: &str = "\
Examples:
  muster node-controller --listen 0.0.0.0:7000 --credentials /pki --store store:7000";

pub const REPLICATION_CONTROLLER: &str = "\
Examples:
  muster replication-controller --listen 0.0.0.0:7000 --credentials /pki --store store:7000";

pub const CONTROLLERS: &str = "\
Examples:
  muster controllers --listen 0.0.0.0:7000 --credentials /pki --store store:7000 --event-ttl 2h";

pub const SCHEDULER: &str = "\
Examples:
  muster scheduler --listen 0.0.0.0:7000 --credentials /pki --store store-1:7000,store-2:7000";

pub const KUBELET: &str = "\
Examples:
  muster kubelet --listen 0.0.0.0:10250 --credentials /pki --store store:7000 --data-dir /data";

pub const PROXY: &str = "\
Examples:
  muster proxy --listen 0.0.0.0:10249 --credentials /pki --store store:7000";

pub const SIMULATED_NODES: &str = "\
Examples:
  muster simulated-nodes --listen 127.0.0.1:0 --ca-dir .muster/pki/ca --store 127.0.0.1:7000 --count 100";
