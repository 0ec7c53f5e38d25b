//! The required rules against a slow and obvious reading of them, while pods, nodes and namespaces change.

use super::rules::REQUIRED;
use super::*;

const NODES: usize = 4;
const NAMESPACES: [&str; 2] = ["n", "m"];

#[derive(Clone, Debug)]
struct Site {
    zone: Option<usize>,
    is_fast: bool,
    is_tainted: bool,
    is_lost: bool,
}

#[derive(Clone, Debug)]
struct Spec {
    namespace: usize,
    app: usize,
    version: usize,
    wants_fast: bool,
    is_spare: bool,
    near: Vec<Term>,
    apart: Vec<Term>,
    spread: Option<Spread>,
}

#[derive(Clone, Debug)]
struct Term {
    app: usize,
    /// Whether the selector is `NotIn`, which no index helps.
    is_negated: bool,
    same_version: bool,
    by_zone: bool,
    /// Its own namespace, `m`, or the open ones.
    reach: u8,
}

#[derive(Clone, Debug)]
struct Spread {
    term: Term,
    max_skew: usize,
    min_domains: usize,
    honors_affinity: bool,
    honors_taints: bool,
}

#[derive(Clone, Debug)]
enum Event {
    Create(Spec),
    Terminate(usize),
    Remove(usize),
    SetNode(usize, Option<Site>),
    Open(usize, bool),
}

fn rarely() -> impl Strategy<Value = bool> {
    prop::bool::weighted(0.2)
}

fn sites() -> impl Strategy<Value = Site> {
    (prop::option::weighted(0.85, 0..2usize), any::<bool>(), rarely(), rarely())
        .prop_map(|(zone, is_fast, is_tainted, is_lost)| Site { zone, is_fast, is_tainted, is_lost })
}

fn terms() -> impl Strategy<Value = Term> {
    (0..2usize, rarely(), rarely(), any::<bool>(), 0..3u8).prop_map(
        |(app, is_negated, same_version, by_zone, reach)| Term { app, is_negated, same_version, by_zone, reach },
    )
}

fn events() -> impl Strategy<Value = Event> {
    let spread = (terms(), 1..3usize, 1..4usize, any::<bool>(), any::<bool>()).prop_map(
        |(term, max_skew, min_domains, honors_affinity, honors_taints)| Spread {
            term: Term { reach: 0, ..term },
            max_skew,
            min_domains,
            honors_affinity,
            honors_taints,
        },
    );
    let some = || prop_oneof![3 => Just(Vec::new()), 1 => prop::collection::vec(terms(), 1..3)];
    let spec = (rarely(), 0..2usize, 0..2usize, rarely(), rarely(), some(), some(), prop::option::of(spread)).prop_map(
        |(elsewhere, app, version, wants_fast, is_spare, near, apart, spread)| Spec {
            namespace: elsewhere.into(),
            app,
            version,
            wants_fast,
            is_spare,
            near,
            apart,
            spread,
        },
    );
    prop_oneof![
        6 => spec.prop_map(Event::Create),
        1 => (0..8usize).prop_map(Event::Terminate),
        2 => (0..8usize).prop_map(Event::Remove),
        2 => (0..NODES, prop::option::weighted(0.8, sites())).prop_map(|(index, site)| Event::SetNode(index, site)),
        1 => (0..2usize, any::<bool>()).prop_map(|(index, is_open)| Event::Open(index, is_open)),
    ]
}

impl Site {
    fn json(&self, index: usize) -> Value {
        let mut labels = json!({"host": index.to_string(), "fast": self.is_fast.to_string()});
        self.zone.iter().for_each(|zone| labels["zone"] = zone.to_string().into());
        let taints =
            [(self.is_tainted, "own", "NoSchedule"), (self.is_lost, "node.kubernetes.io/unreachable", "NoExecute")];
        let taints = taints.iter().filter(|it| it.0).map(|(_, key, effect)| json!({"key": key, "effect": effect}));
        with(with(node(99), "metadata", "labels", labels), "spec", "taints", taints.collect())
    }

    fn repels(&self) -> bool {
        self.is_tainted || self.is_lost
    }
}

impl Term {
    fn json(&self) -> Value {
        let operator = if self.is_negated { "NotIn" } else { "In" };
        let mut term = json!({
            "labelSelector": {"matchExpressions": [{"key": "app", "operator": operator, "values": [self.app.to_string()]}]},
            "matchLabelKeys": Vec::from_iter(self.same_version.then_some("version")),
            "topologyKey": if self.by_zone { "zone" } else { "host" },
        });
        match self.reach {
            1 => term["namespaces"] = json!(["m"]),
            2 => term["namespaceSelector"] = json!({"matchLabels": {"open": "true"}}),
            _ => {}
        }
        term
    }
}

impl Spec {
    fn json(&self) -> Value {
        let required = |terms: &[Term]| json!({REQUIRED: Vec::from_iter(terms.iter().map(Term::json))});
        let policy = |honors| if honors { "Honor" } else { "Ignore" };
        let spread = self.spread.iter().map(|spread| {
            let mut rule = spread.term.json();
            (rule["maxSkew"], rule["minDomains"]) = (spread.max_skew.into(), spread.min_domains.into());
            rule["whenUnsatisfiable"] = "DoNotSchedule".into();
            rule["nodeAffinityPolicy"] = policy(spread.honors_affinity).into();
            rule["nodeTaintsPolicy"] = policy(spread.honors_taints).into();
            rule
        });
        let labels = json!({"app": self.app.to_string(), "version": self.version.to_string()});
        let pod = json!({
            "metadata": {"namespace": NAMESPACES[self.namespace], "labels": labels},
            "spec": {
                "nodeSelector": if self.wants_fast { json!({"fast": "true"}) } else { json!({}) },
                "affinity": {"podAffinity": required(&self.near), "podAntiAffinity": required(&self.apart)},
                "topologySpreadConstraints": Vec::from_iter(spread),
            },
        });
        if self.is_spare { spare(pod) } else { pod }
    }
}

#[derive(Default)]
struct Model {
    sites: [Option<Site>; NODES],
    is_open: [bool; 2],
    specs: BTreeMap<String, Spec>,
}

/// A pod, its node, and whether it is being deleted.
type Placed<'a> = (&'a Spec, usize, bool);

impl Model {
    fn selects(&self, owner: &Spec, term: &Term, pod: &Spec) -> bool {
        let reaches = [pod.namespace == owner.namespace, pod.namespace == 1, self.is_open[pod.namespace]];
        reaches[usize::from(term.reach)]
            && (pod.app == term.app) != term.is_negated
            && (!term.same_version || pod.version == owner.version)
    }

    fn domain(&self, term: &Term, node: usize) -> Option<usize> {
        self.sites[node].as_ref().and_then(|site| if term.by_zone { site.zone } else { Some(node) })
    }

    fn fits(&self, pod: &Spec, node: usize, placed: &[Placed]) -> bool {
        let Some(site) = &self.sites[node] else { return false };
        let is_seen = |node: usize| self.sites[node].as_ref().is_some_and(|site| !(pod.is_spare && site.is_lost));
        let placed = Vec::from_iter(placed.iter().filter(|other| is_seen(other.1)));
        let together =
            |term: &Term, other| self.domain(term, node).is_some_and(|it| self.domain(term, other) == Some(it));
        let clashes = |owner: &Spec, other: &Spec, at| {
            owner.apart.iter().any(|it| self.selects(owner, it, other) && together(it, at))
        };
        let is_wanted = |other: &Spec| pod.near.iter().all(|term| self.selects(pod, term, other));
        let wanted = Vec::from_iter(placed.iter().filter(|other| is_wanted(other.0)).map(|other| other.1));
        let is_first =
            is_wanted(pod) && pod.near.iter().all(|it| wanted.iter().all(|at| self.domain(it, *at).is_none()));
        let is_near =
            |term| self.domain(term, node).is_some() && (is_first || wanted.iter().any(|at| together(term, *at)));
        let is_even = |Spread { term, max_skew, min_domains, honors_affinity, honors_taints }: &Spread| {
            let mut counts = BTreeMap::<usize, usize>::new();
            for at in (0..NODES).filter(|at| is_seen(*at)) {
                let site = self.sites[at].as_ref().unwrap();
                let is_out = (*honors_affinity && pod.wants_fast && !site.is_fast) || (*honors_taints && site.repels());
                if let Some(domain) = self.domain(term, at).filter(|_| !is_out) {
                    let here =
                        placed.iter().filter(|other| other.1 == at && !other.2 && self.selects(pod, term, other.0));
                    *counts.entry(domain).or_default() += here.count();
                }
            }
            let least = if counts.len() < *min_domains { 0 } else { *counts.values().min().unwrap() };
            let own = usize::from(self.selects(pod, term, pod));
            self.domain(term, node).is_some_and(|domain| counts[&domain] + own - least <= *max_skew)
        };
        !site.repels()
            && (site.is_fast || !pod.wants_fast)
            && !placed.iter().any(|(other, at, _)| clashes(pod, other, *at) || clashes(other, pod, *at))
            && pod.near.iter().all(is_near)
            && pod.spread.iter().all(is_even)
    }

    fn placed(&self, world: &World) -> Vec<Placed<'_>> {
        let placed = world.stored.iter().filter_map(|(name, pod)| {
            let node = pod["spec"]["nodeName"].as_str()?[1..].parse().unwrap();
            Some((&self.specs[name], node, !pod["metadata"]["deletionTimestamp"].is_null()))
        });
        placed.collect()
    }

    fn apply(&mut self, world: &mut World, serial: usize, event: Event) {
        let nth = |world: &World, index| world.stored.iter().nth(index).map(|(name, pod)| (name.clone(), pod.clone()));
        match event {
            Event::Create(spec) => {
                world.put(&format!("p{serial}"), Some(spec.json()));
                self.specs.insert(format!("p{serial}"), spec);
            }
            Event::Terminate(index) => {
                let running = nth(world, index).filter(|(_, pod)| !pod["spec"]["nodeName"].is_null());
                running.into_iter().for_each(|(name, pod)| world.put(&name, Some(deleting(pod))));
            }
            Event::Remove(index) => nth(world, index).into_iter().for_each(|(name, _)| world.put(&name, None)),
            Event::SetNode(index, site) => {
                world.put_node(index, site.as_ref().map(|site| site.json(index)));
                self.sites[index] = site;
            }
            Event::Open(index, is_open) => {
                let namespace = json!({"metadata": {"labels": {"open": is_open.to_string()}}});
                world.planner.namespace_changed(added("", NAMESPACES[index], namespace));
                self.is_open[index] = is_open;
            }
        }
        world.deliver(usize::MAX);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 128, ..ProptestConfig::default() })]

    #[test]
    fn each_node_is_judged_as_the_reference_does_and_no_pod_that_fits_is_left_waiting(
        first in prop::collection::vec(sites(), NODES),
        events in prop::collection::vec(events(), 0..40),
    ) {
        let (mut world, mut model) = (World::default(), Model::default());
        let first = first.into_iter().enumerate().map(|(index, site)| Event::SetNode(index, Some(site)));
        for (serial, event) in first.chain(events).enumerate() {
            model.apply(&mut world, serial, event);
            for has_reacted in [false, true] {
                let placed = model.placed(&world);
                for (name, _) in world.stored.iter().filter(|(_, pod)| pod["spec"]["nodeName"].is_null()) {
                    let expected = (0..NODES).filter(|node| model.fits(&model.specs[name], *node, &placed));
                    let nodes = world.planner.explain(&Key::new("n", name)).unwrap().nodes;
                    let found = Vec::from_iter(nodes.into_iter().filter(|it| it.refusals.is_empty()).map(|it| it.node));
                    prop_assert_eq!(&found, &Vec::from_iter(expected.map(|node| format!("n{node}"))), "{}", name);
                    prop_assert!(!has_reacted || found.is_empty(), "{} was not woken", name);
                }
                world.react();
            }
        }
        Vec::from_iter(world.stored.keys().cloned()).iter().for_each(|name| world.put(name, None));
        world.react();
        prop_assert!(world.planner.cluster.census().is_empty());
    }
}
