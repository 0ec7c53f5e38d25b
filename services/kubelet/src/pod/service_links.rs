//! The variables that name Services, as Docker's links did.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Pod;

use crate::supplies::Stock;
use crate::supplies::need::Need;
use crate::supplies::views::ServiceSpec;

pub type Variables = BTreeMap<String, String>;

/// Those of the API's Service, and of the Services in the pod's namespace unless the pod declines them.
pub fn variables(pod: &Pod, stock: &Stock) -> Result<Variables, String> {
    let mut services = BTreeMap::new();
    for need in [Need::api_service()].into_iter().chain(Need::linked_services(pod)) {
        let found = stock.services(&need)?.into_iter();
        services.extend(found.filter(|(_, service)| !matches!(&*service.spec.cluster_ip, "" | "None")));
    }
    Ok(services.into_iter().flat_map(|(name, service)| of_service(name, &service.spec)).collect())
}

fn of_service(name: &str, ServiceSpec { cluster_ip: address, ports }: &ServiceSpec) -> Vec<(String, String)> {
    let mut found = vec![("SERVICE_HOST".to_owned(), address.clone())];
    for (position, port) in ports.iter().enumerate() {
        let (number, protocol) = (port.port.to_string(), port.protocol.to_ascii_lowercase());
        let (url, link) = (format!("{protocol}://{address}:{number}"), format!("PORT_{number}_{protocol}"));
        if position == 0 {
            found.extend([("SERVICE_PORT".into(), number.clone()), ("PORT".into(), url.clone())]);
        }
        if !port.name.is_empty() {
            found.push((format!("SERVICE_PORT_{}", port.name), number.clone()));
        }
        let parts = [("", url), ("_PROTO", protocol), ("_PORT", number), ("_ADDR", address.clone())];
        found.extend(parts.map(|(suffix, value)| (format!("{link}{suffix}"), value)));
    }
    let shouted = |suffix| format!("{name}_{suffix}").to_ascii_uppercase().replace('-', "_");
    found.into_iter().map(|(suffix, value)| (shouted(suffix), value)).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::pod_with;

    #[test]
    fn services_with_an_address_are_named_and_the_api_always() {
        let service = |address, ports| json!({"spec": {"clusterIP": address, "ports": ports}});
        let ports = json!([{"name": "sql-a", "port": 5432, "protocol": "TCP"}, {"port": 53, "protocol": "UDP"}]);
        let own = json!({"my-db": service("10.96.0.7", ports), "headless": service("None", json!([]))});
        let stock = Stock::default()
            .with(Need::api_service(), json!({"kubernetes": service("10.96.0.1", json!([]))}))
            .with(Need::Services("shop".into()), own);
        let seen = |links: bool| {
            let all = variables(&pod_with(json!({"enableServiceLinks": links})), &stock).unwrap();
            all.iter().map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join(" ")
        };
        assert_eq!(seen(false), "KUBERNETES_SERVICE_HOST=10.96.0.1");
        assert_eq!(
            seen(true),
            "KUBERNETES_SERVICE_HOST=10.96.0.1 MY_DB_PORT=tcp://10.96.0.7:5432 \
             MY_DB_PORT_53_UDP=udp://10.96.0.7:53 MY_DB_PORT_53_UDP_ADDR=10.96.0.7 MY_DB_PORT_53_UDP_PORT=53 \
             MY_DB_PORT_53_UDP_PROTO=udp MY_DB_PORT_5432_TCP=tcp://10.96.0.7:5432 MY_DB_PORT_5432_TCP_ADDR=10.96.0.7 \
             MY_DB_PORT_5432_TCP_PORT=5432 MY_DB_PORT_5432_TCP_PROTO=tcp MY_DB_SERVICE_HOST=10.96.0.7 \
             MY_DB_SERVICE_PORT=5432 MY_DB_SERVICE_PORT_SQL_A=5432"
        );
    }
}
