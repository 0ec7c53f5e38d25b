//! `muster bootstrap`: the certificates, join token and kubeconfig of a compose cluster. It is safe to repeat.

#[cfg(test)]
mod tests;

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use muster_objects::names::check_dns_label;
use muster_objects::network::{DEFAULT_SERVICE_RANGE, Ipv4Net, parse_range};
use muster_rpc::credentials::Pems;
use muster_rpc::{Authority, Certificate, Credentials, Identity, Service, files};
use muster_store::ENCRYPTION_KEY_FILE;

use crate::console;

/// The nodes use it within seconds, and each start makes another.
const TOKEN_LIFETIME: Duration = Duration::from_secs(15 * 60);

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Folder that gets ca/, join/token, and a folder of credentials named after each service
    #[arg(long, value_name = "DIR")]
    pki_dir: PathBuf,
    /// Give each service one folder of credentials for each of these machines, inside its own
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = machine_name)]
    machines: Vec<String>,
    /// User and group that the services run as
    #[arg(long, value_name = "ID", default_value_t = 65532)]
    service_user: u32,
    /// Folder that gets the kubeconfig, an administrator's credentials, and images/
    #[arg(long, value_name = "DIR")]
    client_dir: PathBuf,
    /// Give that folder and its parent to the owner of this file
    #[arg(long, value_name = "FILE")]
    owner_of: PathBuf,
    /// The Kubernetes API's address, for the kubeconfig; may be repeated, once for each gateway
    #[arg(long, value_name = "URL", required = true)]
    server: Vec<String>,
    /// The store's range of Service addresses, whose first the gateway's certificate names
    #[arg(long, value_name = "CIDR", default_value = DEFAULT_SERVICE_RANGE, value_parser = parse_range)]
    service_cluster_ip_range: Ipv4Net,
}

fn machine_name(text: &str) -> Result<String, String> {
    check_dns_label(text).map(|()| text.into()).map_err(|why| why.to_string())
}

pub async fn run(args: Args) -> Result<()> {
    bootstrap(&args, SystemTime::now())?;
    let facts = serde_json::json!({"kubeconfig": args.client_dir.join("kubeconfig").to_string_lossy()});
    if console::is_json() { console::answer("", facts) } else { Ok(()) }
}

fn bootstrap(args: &Args, now: SystemTime) -> Result<()> {
    for server in &args.server {
        let port = server.parse().ok().filter(|url: &http::Uri| url.scheme_str() == Some("https"));
        let port = port.and_then(|url| url.port_u16()).filter(|port| *port != 0);
        ensure!(port.is_some(), "--server: {server:?} is not https://HOST:PORT with a fixed port");
    }
    let owner = fs::metadata(&args.owner_of);
    let owner = owner.with_context(|| format!("--owner-of: cannot read {}", args.owner_of.display()))?;
    let services = Owner { user: args.service_user, group: args.service_user };

    let ca_dir = args.pki_dir.join("ca");
    let issuer = Issuer::open(&ca_dir, now)?;
    let key_file = muster_store::provide_encryption_key(&ca_dir)?;
    let encryption_key = fs::read(&key_file).with_context(|| format!("cannot read {}", key_file.display()))?;
    for service in Service::ALL {
        let folder = args.pki_dir.join(service.name());
        let replicas: Vec<_> = args.machines.iter().map(|machine| folder.join(machine)).collect();
        for own in if replicas.is_empty() { std::slice::from_ref(&folder) } else { &replicas } {
            issuer.provide(own, &service.identity(), &hosts(*service, args.service_cluster_ip_range))?;
            if *service == Service::Store {
                files::replace_durably(&own.join(ENCRYPTION_KEY_FILE), &encryption_key)?;
            }
            services.take_with_contents(own)?;
        }
        services.take(&folder)?;
    }

    let token = muster_node_controller::join_token(&ca_dir, TOKEN_LIFETIME)?;
    files::create_private_dir(&args.pki_dir.join("join"))?;
    files::replace(&args.pki_dir.join("join/token"), token.as_bytes())?;
    services.take_with_contents(&ca_dir)?;

    let admin = issuer.provide(&args.client_dir, &Identity::administrator(), &[])?;
    let kubeconfig = muster_client::failover_kubeconfig_text(&args.server, &admin.ca, &admin.certificate, &admin.key);
    files::replace(&args.client_dir.join("kubeconfig"), kubeconfig.as_bytes())?;
    files::create_private_dir(&args.client_dir.join("images"))?;
    // Docker makes the missing folders of a bind mount as root, and `muster up` needs to write in the parent too.
    let owner = Owner { user: owner.uid(), group: owner.gid() };
    owner.take_with_contents(&args.client_dir)?;
    args.client_dir.parent().filter(|parent| parent.file_name().is_some()).map_or(Ok(()), |parent| owner.take(parent))
}

/// The names by which a service is dialled: from the host, from other containers and, for the API, from pods.
fn hosts(service: Service, service_range: Ipv4Net) -> Vec<String> {
    let mut hosts = Vec::from(["127.0.0.1", "localhost", service.name()].map(String::from));
    if service == Service::Gateway {
        hosts.extend(crate::control_plane::api_names(service_range));
    }
    hosts
}

struct Issuer {
    authority: Authority,
    now: SystemTime,
}

impl Issuer {
    fn open(folder: &Path, now: SystemTime) -> Result<Self> {
        let authority = Authority::load_or_create(folder)?;
        // Nodes that have joined trust this one alone, so a new one means a new cluster.
        ensure!(
            Certificate::from_pem(authority.certificate())?.expires > now,
            "the certificate authority in {} has expired",
            folder.display()
        );
        Ok(Self { authority, now })
    }

    /// The credentials in a folder, which are replaced only if they would not work.
    fn provide(&self, folder: &Path, identity: &Identity, hosts: &[String]) -> Result<Pems> {
        if let Some(present) = Pems::load(folder).ok().filter(|present| self.would_work(present, identity, hosts)) {
            return Ok(present);
        }
        let issued = self.authority.issue(identity, hosts)?;
        issued.save_durably(folder)?;
        Ok(issued)
    }

    fn would_work(&self, present: &Pems, identity: &Identity, hosts: &[String]) -> bool {
        let suffices = |own: Certificate| {
            own.identity == *identity && own.expires > self.now && hosts.iter().all(|host| own.hosts.contains(host))
        };
        present.ca == self.authority.certificate()
            && Credentials::from_pems(present).is_ok()
            && Certificate::from_pem(&present.certificate).is_ok_and(suffices)
    }
}

#[derive(Clone, Copy)]
struct Owner {
    user: u32,
    group: u32,
}

impl Owner {
    fn take(self, path: &Path) -> Result<()> {
        let changed = lchown(path, Some(self.user), Some(self.group));
        changed.with_context(|| format!("cannot give {} to user {}", path.display(), self.user))
    }

    /// A folder and its entries, and nobody else may enter it.
    fn take_with_contents(self, folder: &Path) -> Result<()> {
        let closed = fs::set_permissions(folder, fs::Permissions::from_mode(0o700));
        let entries = closed.and_then(|()| fs::read_dir(folder));
        for entry in entries.with_context(|| format!("cannot make {} private", folder.display()))? {
            self.take(&entry?.path())?;
        }
        self.take(folder)
    }
}
