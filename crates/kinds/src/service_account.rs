//! ServiceAccounts.

use jiff::Timestamp;
use muster_objects::well_known;
use serde_json::{Value, json};

use crate::field::Field;
use crate::json::{Edit, Read};
use crate::kind::Rules;
use crate::{Column, Kind, table};

pub const KIND: Kind = Kind {
    resource: well_known::SERVICE_ACCOUNTS,
    group: "",
    version: "v1",
    api_version: "v1",
    kind: "ServiceAccount",
    plural: "serviceaccounts",
    singular: "serviceaccount",
    short_names: &["sa"],
    namespaced: true,
    extra_subresources: &["token"],
    columns: &[Column::NAME, Column::integer("Secrets", "The number of Secrets that it lists."), Column::AGE],
    rules: &ServiceAccounts,
    ..Kind::PLAIN
};

const ENFORCE_SECRETS: &str = "kubernetes.io/enforce-mountable-secrets";

struct ServiceAccounts;

impl Rules for ServiceAccounts {
    fn fill_defaults(&self, account: &mut Value, _: Option<&Value>) {
        for secret in account.items_at("secrets") {
            let name = secret["name"].clone();
            *secret = json!({});
            secret.set("name", name);
        }
    }

    fn validate(&self, account: &Value, _: Option<&Value>, root: &Field) {
        let enforces = account["metadata"]["annotations"][ENFORCE_SECRETS].text();
        if ["1", "t", "true"].iter().any(|yes| enforces.eq_ignore_ascii_case(yes)) {
            root.child("metadata.annotations")
                .key(ENFORCE_SECRETS)
                .forbidden("a pod's Secrets are not limited by its account here: put them in separate namespaces");
        }
    }

    fn cells(&self, account: &Value, now: Timestamp) -> Vec<Value> {
        vec![table::name(account), account["secrets"].items().len().into(), table::age(account, now)]
    }
}
