//! Gives a Service its cluster IP and node ports, and keeps Nodes' pod ranges apart.
//!
//! It only fills in the draft. What a draft claims is taken when its change is staged, so a dry run or a refusal takes
//! nothing.

use std::collections::{BTreeSet, HashMap};
use std::net::Ipv4Addr;
use std::ops::RangeInclusive;

use muster_kinds::{Kind, needs_health_check_port, needs_node_ports};
use muster_objects::network::{Span, first_address};
use muster_objects::well_known::{API_SERVICE, DEFAULT_NAMESPACE, NODES, SERVICES};
use muster_objects::{ApiError, Cause, Key};
use serde_json::{Value, json};

use super::{Context, Draft, section, set, take_list};
use crate::claims::{Claim, Pool, port_number};
use crate::record::{items, text};

const HEALTH_PORT: &str = "healthCheckNodePort";

pub fn api_service() -> Key {
    Key::new(DEFAULT_NAMESPACE, API_SERVICE)
}

impl Context<'_> {
    pub(super) fn allocate(&mut self, draft: &mut Draft) -> Result<(), ApiError> {
        let kind = draft.address.kind;
        let faults = match kind.resource {
            SERVICES => self.check_requested(draft)?,
            NODES => self.check_pod_ranges(draft),
            _ => return Ok(()),
        };
        if !faults.is_empty() {
            return Err(ApiError::invalid(kind.kind, &draft.address.key.name, faults));
        }
        if kind.resource == SERVICES {
            self.fill_cluster_ip(draft)?;
            self.fill_node_ports(draft)?;
        }
        Ok(())
    }

    /// What the Service holds already passes, even outside a range that has changed since.
    fn check_requested(&self, draft: &Draft) -> Result<Vec<Cause>, ApiError> {
        let (spec, mut faults) = (&draft.object["spec"], Vec::new());
        let is_api = draft.address.key == api_service();
        if let Some(before) = draft.before.as_ref().filter(|_| is_api) {
            let old = before.parse()?;
            let changed = ["type", "ports", "selector"].into_iter().filter(|name| old["spec"][name] != spec[name]);
            faults
                .extend(changed.map(|name| Cause::forbidden(format!("spec.{name}"), "this Service leads to the API")));
        }
        if let Ok(address) = text(&spec["clusterIP"]).parse::<Ipv4Addr>()
            && !(is_api && address == first_address(self.policy.ranges.cluster_ips) && self.is_free(draft, address))
            && let Some(why) = self.obstacle(draft, Pool::ClusterIps, address.to_bits())
        {
            faults.push(Cause::invalid("spec.clusterIPs", &spec["clusterIPs"], why));
        }
        let ports = items(&spec["ports"]).iter().enumerate();
        let ports = ports.map(|(index, port)| (format!("spec.ports[{index}].nodePort"), &port["nodePort"]));
        for (field, port) in ports.chain([(format!("spec.{HEALTH_PORT}"), &spec[HEALTH_PORT])]) {
            let why = port_number(port).and_then(|port| self.obstacle(draft, Pool::NodePorts, port));
            faults.extend(why.map(|why| Cause::invalid(field, port, why)));
        }
        Ok(faults)
    }

    fn is_free(&self, draft: &Draft, address: Ipv4Addr) -> bool {
        self.holder(draft.address.kind, Pool::ClusterIps, address.to_bits()).is_none()
    }

    fn obstacle(&self, draft: &Draft, pool: Pool, number: u32) -> Option<String> {
        match self.holder(draft.address.kind, pool, number) {
            Some(holder) if *holder == draft.address.key => None,
            Some(holder) => Some(format!("is already allocated to the Service {holder}")),
            None if self.usable(pool).contains(&number) => None,
            None => Some(format!("is not among {}", self.describe(pool))),
        }
    }

    fn fill_cluster_ip(&mut self, draft: &mut Draft) -> Result<(), ApiError> {
        let spec = &draft.object["spec"];
        if spec["type"] != "ExternalName" && spec["clusterIP"].is_null() {
            let address = Ipv4Addr::from_bits(self.pick(draft, Pool::ClusterIps, &BTreeSet::new())?).to_string();
            let spec = section(&mut draft.object, "spec");
            set(spec, "clusterIPs", json!([address]));
            set(spec, "clusterIP", address);
        }
        Ok(())
    }

    fn fill_node_ports(&mut self, draft: &mut Draft) -> Result<(), ApiError> {
        let spec = &draft.object["spec"];
        let lacks_health_port = needs_health_check_port(spec) && spec[HEALTH_PORT].is_null();
        let mut own: BTreeSet<_> = port_number(&spec[HEALTH_PORT]).into_iter().collect();
        own.extend(items(&spec["ports"]).iter().filter_map(|port| port_number(&port["nodePort"])));
        if needs_node_ports(spec) {
            let mut ports = take_list(section(&mut draft.object, "spec"), "ports");
            // The TCP and UDP sides of one port share a node port, unless another port uses it for that protocol.
            let (mut by_number, mut in_use) = (HashMap::new(), BTreeSet::new());
            let sides = |port: &Value| (port["port"].as_i64(), text(&port["protocol"]).to_owned());
            for (port, node_port) in ports.iter().filter_map(|port| Some((port, port_number(&port["nodePort"])?))) {
                let (number, protocol) = sides(port);
                by_number.insert(number, node_port);
                in_use.insert((node_port, protocol));
            }
            for port in ports.iter_mut().filter(|port| port["nodePort"].is_null()) {
                let (number, protocol) = sides(port);
                let node_port = match by_number.get(&number) {
                    Some(&shared) if !in_use.contains(&(shared, protocol.clone())) => shared,
                    _ => self.pick(draft, Pool::NodePorts, &own)?,
                };
                own.insert(node_port);
                by_number.insert(number, node_port);
                in_use.insert((node_port, protocol));
                set(super::members(port), "nodePort", node_port);
            }
            set(section(&mut draft.object, "spec"), "ports", ports);
        }
        if lacks_health_port {
            let port = self.pick(draft, Pool::NodePorts, &own)?;
            set(section(&mut draft.object, "spec"), HEALTH_PORT, port);
        }
        Ok(())
    }

    /// A random free number that is not among `own`, so that one just freed is seldom met again by a stale client. As
    /// in Kubernetes, the low end of a range goes last, which leaves it to Services that ask for a fixed number.
    fn pick(&mut self, draft: &Draft, pool: Pool, own: &BTreeSet<u32>) -> Result<u32, ApiError> {
        let (kind, key, usable) = (draft.address.kind, &draft.address.key, self.usable(pool));
        let (first, last) = (*usable.start(), *usable.end());
        let size = last.saturating_sub(first);
        let low_end = if pool == Pool::ClusterIps { (size / 16).clamp(16, 256) } else { (size / 32).clamp(16, 128) };
        let upper = if size > low_end { first + low_end } else { first };
        let start = self.random.u32(upper..=last.max(upper));

        let is_free =
            |number: &u32| !own.contains(number) && self.holder(kind, pool, *number).is_none_or(|it| it == key);
        let stored = self.state.ledger();
        let unstored = |from| {
            let next = move |number: &u32| stored.next_free(pool, number.checked_add(1)?);
            std::iter::successors(stored.next_free(pool, from), next).take_while(|number| *number <= last)
        };
        // The stored ledger still counts what this write and the staged ones give up.
        let replaced = self.staged.changes().iter().filter_map(|change| change.before.as_ref()).chain(&draft.before);
        let given_up = replaced.flat_map(|record| &record.claims).filter_map(|claim| match *claim {
            Claim::Number(of, number) if of == pool && usable.contains(&number) => Some(number),
            _ => None,
        });
        [start, upper, first].into_iter().flat_map(unstored).chain(given_up).find(is_free).ok_or_else(|| {
            let message = format!("the range is full: all of {} are allocated", self.describe(pool));
            ApiError::internal(message).about(SERVICES, &key.name)
        })
    }

    fn holder(&self, kind: &Kind, pool: Pool, number: u32) -> Option<&Key> {
        let stored = || self.state.ledger().holder(pool, number).filter(|key| self.staged.get(kind, key).is_none());
        self.staged.ledger().holder(pool, number).or_else(stored)
    }

    /// The addresses leave out the range's own two and the API's.
    fn usable(&self, pool: Pool) -> RangeInclusive<u32> {
        let range = self.policy.ranges.cluster_ips;
        match pool {
            Pool::ClusterIps => first_address(range).to_bits() + 1..=range.broadcast().to_bits() - 1,
            Pool::NodePorts => self.policy.ranges.node_ports.clone(),
        }
    }

    fn describe(&self, pool: Pool) -> String {
        let (first, last) = self.usable(pool).into_inner();
        match pool {
            Pool::ClusterIps => {
                let [first, last] = [first, last].map(Ipv4Addr::from_bits);
                format!(
                    "the cluster IPs {first} to {last} (--service-cluster-ip-range {})",
                    self.policy.ranges.cluster_ips
                )
            }
            Pool::NodePorts => format!("the node ports {first}-{last} (--service-node-port-range)"),
        }
    }

    fn check_pod_ranges(&self, draft: &Draft) -> Vec<Cause> {
        // A Node's ranges are set once.
        if draft.before.as_ref().is_some_and(|before| !before.claims.is_empty()) {
            return Vec::new();
        }
        let services = Span::from(self.policy.ranges.cluster_ips);
        let fault = |(index, range): (usize, &Value)| {
            let span = Span::parse(text(range))?;
            let stored = self.state.ledger().overlapping(span);
            let stored = stored.filter(|key| self.staged.get(draft.address.kind, key).is_none());
            let why = match self.staged.ledger().overlapping(span).chain(stored).next() {
                Some(other) => format!("overlaps the pod range of the Node {other}"),
                None if span.first <= services.last && services.first <= span.last => {
                    format!("overlaps the Service range {}", self.policy.ranges.cluster_ips)
                }
                None => return None,
            };
            Some(Cause::invalid(format!("spec.podCIDRs[{index}]"), range, why))
        };
        items(&draft.object["spec"]["podCIDRs"]).iter().enumerate().filter_map(fault).collect()
    }
}
