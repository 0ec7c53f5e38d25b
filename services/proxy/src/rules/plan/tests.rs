use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, json};

use super::*;
use crate::catalog::Catalog;
use crate::frontends::tests::frontends;

/// Runs scripts as strictly as the kernel does: nothing is added twice, missing when deleted, or deleted while in use.
#[derive(Debug, Default, PartialEq)]
struct Kernel {
    elements: BTreeMap<(String, String), String>,
    /// Chains with their rules, and sets.
    objects: BTreeMap<String, String>,
}

impl Kernel {
    fn run(&mut self, script: &str) {
        for line in script.lines() {
            let words: Vec<_> = line.splitn(6, ' ').collect();
            let (name, rest) = (words[4].to_owned(), words.get(5).copied().unwrap_or_default());
            let elements = rest.trim_matches(['{', '}']).split(',').map(str::trim).filter(|each| !each.is_empty());
            let mut elements = elements.map(|each| each.split_once(" : ").unwrap_or((each, "")));
            match (words[0], words[1]) {
                ("add", "element") => assert!(
                    elements
                        .all(|(key, value)| self.elements.insert((name.clone(), key.into()), value.into()).is_none())
                ),
                ("delete", "element") => {
                    assert!(elements.all(|(key, _)| self.elements.remove(&(name.clone(), key.into())).is_some()));
                }
                ("add", "rule") => self.objects.get_mut(&name).unwrap().push_str(&format!("{rest} ")),
                ("add", _) => assert_eq!(self.objects.insert(name, String::new()), None),
                ("flush", _) => self.objects.get_mut(&name).unwrap().clear(),
                _ => assert!(self.objects.remove(&name).is_some()),
            }
            let words = self.elements.values().chain(self.objects.values()).flat_map(|text| text.split([' ', '@']));
            for word in
                words.filter(|word| ["pick-", "guard-", "sticky-", "clients-"].iter().any(|it| word.starts_with(it)))
            {
                assert!(self.objects.contains_key(word), "{word} is missing after: {line}");
            }
        }
    }
}

fn new_planner() -> Planner {
    Planner::new(Name::of("n", Ipv4Net::default()))
}

fn service(number: u8, [sticky, local, guarded, external]: [bool; 4]) -> Value {
    json!({
        "spec": {
            "type": "LoadBalancer", "clusterIP": format!("10.96.0.{number}"),
            "ports": [{"name": "http", "port": 80, "nodePort": 30000}, {"name": "dns", "protocol": "UDP", "port": 53}],
            "sessionAffinity": if sticky { "ClientIP" } else { "None" },
            "externalTrafficPolicy": if local { "Local" } else { "Cluster" },
            "loadBalancerSourceRanges": Vec::from_iter(guarded.then_some("192.0.2.0/24")),
            "externalIPs": Vec::from_iter(external.then_some("10.96.0.1")),
        },
        "status": {"loadBalancer": {"ingress": [{"ip": "192.0.2.1"}]}},
    })
}

fn endpoints(hosts: &[u8]) -> Value {
    let node = |host: u8| if host.is_multiple_of(2) { "here" } else { "there" };
    hosts.iter().map(|host| json!({"addresses": [format!("10.244.0.{host}")], "nodeName": node(*host)})).collect()
}

#[test]
fn one_endpoint_change_touches_only_its_own_elements() {
    let (mut catalog, mut frontends, mut planner) = (Catalog::default(), frontends(), new_planner());
    for (name, address) in [("a", "10.96.0.1"), ("b", "10.96.0.2")] {
        catalog.set_service(name, Some(json!({"spec": {"clusterIP": address, "ports": [{"port": 80}]}})));
        catalog.set_endpoints(name, endpoints(&[2, 3]));
        planner.plan(&frontends.update(&catalog, [&Key::new("shop", name)]));
    }
    catalog.set_endpoints("b", endpoints(&[2, 4]));
    assert_eq!(
        planner.plan(&frontends.update(&catalog, [&Key::new("shop", "b")])),
        "delete element ip muster-0.0.0.0-n inside-tcp { 10.96.0.2 . 80 . 1, }\n\
         add element ip muster-0.0.0.0-n inside-tcp { 10.96.0.2 . 80 . 1 : 10.244.0.4 . 8080, }\n"
    );
}

proptest! {
    #![proptest_config(Config { cases: 24, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn any_run_of_changes_ends_where_a_full_sync_would(
        batches in prop::collection::vec(
            prop::collection::vec((1..4_u8, any::<Option<[bool; 4]>>(), prop::collection::vec(2..6_u8, 0..3)), 1..4),
            1..6,
        ),
    ) {
        let (mut catalog, mut known) = (Catalog::default(), frontends());
        let (mut planner, mut kernel) = (new_planner(), Kernel::default());
        for batch in batches {
            let mut keys = Vec::new();
            for (number, traits, hosts) in batch {
                let name = format!("s{number}");
                catalog.set_service(&name, traits.map(|traits| service(number, traits)));
                catalog.set_endpoints(&name, endpoints(&hosts));
                keys.push(Key::new("shop", &name));
            }
            kernel.run(&planner.plan(&known.update(&catalog, &keys)));
        }
        let (all, mut fresh) = (|| catalog.services.iter().map(|(key, _)| key), Kernel::default());
        fresh.run(&new_planner().plan(&frontends().update(&catalog, all())));
        prop_assert_eq!(kernel, fresh);
        prop_assert_eq!(planner.plan(&known.update(&catalog, all())), "");
    }
}
