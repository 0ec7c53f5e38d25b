use std::collections::BTreeMap;

use muster_rpc::credentials::KEY_FILE;

use super::*;

const YEAR: Duration = Duration::from_secs(366 * 24 * 3600);

struct Fixture {
    args: Args,
    _folder: tempfile::TempDir,
}

impl Fixture {
    fn started() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let args = Args {
            pki_dir: folder.path().join("pki"),
            service_user: rustix::process::getuid().as_raw(),
            client_dir: folder.path().join(".muster/compose"),
            owner_of: folder.path().into(),
            machines: Vec::new(),
            server: vec!["https://127.0.0.1:7443".into()],
            service_cluster_ip_range: parse_range(DEFAULT_SERVICE_RANGE).unwrap(),
        };
        bootstrap(&args, SystemTime::now()).unwrap();
        Self { args, _folder: folder }
    }

    fn certificates(&self) -> BTreeMap<&'static str, Option<String>> {
        let services = Service::ALL.iter().map(|service| (service.name(), self.args.pki_dir.join(service.name())));
        let folders = services.chain([("admin", self.args.client_dir.clone())]);
        folders.map(|(name, folder)| (name, Pems::load(&folder).ok().map(|pems| pems.certificate))).collect()
    }

    /// Whose certificates another start replaces.
    fn replaced_after(&self, time: Duration) -> Vec<&'static str> {
        let before = self.certificates();
        bootstrap(&self.args, SystemTime::now() + time).unwrap();
        self.certificates().into_iter().filter(|(name, now)| before[name] != *now).map(|(name, _)| name).collect()
    }
}

#[test]
fn certificates_are_kept_until_they_expire() {
    let fixture = Fixture::started();
    assert_eq!(fixture.replaced_after(YEAR / 2), [""; 0]);
    assert_eq!(fixture.replaced_after(YEAR).len(), Service::ALL.len() + 1);
    let refusal = bootstrap(&fixture.args, SystemTime::now() + 11 * YEAR).unwrap_err().to_string();
    assert!(refusal.ends_with("has expired"), "{refusal}");
}

#[test]
fn only_credentials_that_would_not_work_are_replaced() {
    let mut fixture = Fixture::started();
    let pki = fixture.args.pki_dir.clone();
    fs::write(pki.join("store").join(KEY_FILE), "damaged").unwrap();
    Pems::load(&pki.join("controllers")).unwrap().save(&pki.join("scheduler")).unwrap();
    fixture.args.service_cluster_ip_range = parse_range("10.100.0.0/24").unwrap();
    assert_eq!(fixture.replaced_after(Duration::ZERO), ["gateway", "scheduler", "store"]);

    // As after `docker compose down --volumes`, which leaves the client's folder.
    fs::remove_dir_all(pki.join("ca")).unwrap();
    assert_eq!(fixture.replaced_after(Duration::ZERO).len(), Service::ALL.len() + 1);
}

#[test]
fn each_machines_replica_has_a_key_of_its_own() {
    let Fixture { mut args, _folder } = Fixture::started();
    args.machines = vec!["a".into(), "b".into()];
    bootstrap(&args, SystemTime::now()).unwrap();
    let [a, b] = ["store/a", "store/b"].map(|folder| Pems::load(&args.pki_dir.join(folder)).unwrap());
    assert!(a.ca == b.ca && a.key != b.key);
    let key_in = |folder| fs::read(args.pki_dir.join(folder).join(ENCRYPTION_KEY_FILE)).ok();
    assert!(key_in("ca").is_some() && key_in("store/a") == key_in("ca") && key_in("store/b") == key_in("ca"));
    assert_eq!(key_in("gateway/a"), None);
    assert!(machine_name("../a").is_err());
}

#[test]
fn the_kubeconfig_follows_the_port_and_is_private() {
    let Fixture { mut args, _folder } = Fixture::started();
    args.server = vec!["https://127.0.0.1:9443".into()];
    bootstrap(&args, SystemTime::now()).unwrap();
    assert!(fs::read_to_string(args.client_dir.join("kubeconfig")).unwrap().contains(&args.server[0]));
    for name in ["", "kubeconfig", KEY_FILE] {
        assert_eq!(fs::metadata(args.client_dir.join(name)).unwrap().mode() & 0o077, 0, "{name}");
    }
    args.server.push("https://127.0.0.1:0".into());
    assert!(bootstrap(&args, SystemTime::now()).unwrap_err().to_string().starts_with("--server: "));
}
