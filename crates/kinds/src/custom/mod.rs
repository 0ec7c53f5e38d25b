//! The kinds that CustomResourceDefinitions add: what a stored definition says, in the form that serving it needs.

mod columns;
mod conform;
mod entry;
mod formats;
pub(crate) mod path;
pub(crate) mod pattern;
mod schema;
mod validate;

use std::sync::{Arc, OnceLock};

use muster_objects::Cause;
use serde_json::Value;

use self::columns::PrinterColumn;
pub use self::conform::metadata_schema;
use self::entry::Identity;
pub use self::entry::ScalePaths;
pub(crate) use self::entry::has_room_for;
pub use self::schema::Node;
pub(crate) use self::validate::validate;
use crate::Kind;
use crate::json::{Edit, Read};

/// A definition whose names have been accepted. It keeps no descriptions, so it is far smaller than its JSON.
#[derive(Debug)]
pub struct Definition {
    pub generation: i64,
    pub short_names: Vec<String>,
    pub categories: Vec<String>,
    pub versions: Vec<Arc<Version>>,
    /// The version in which objects are stored.
    pub storage: Arc<Version>,
}

#[derive(Debug)]
pub struct Version {
    identity: Identity,
    entry: OnceLock<&'static Kind>,
    pub api_version: String,
    pub list_kind: String,
    pub is_served: bool,
    /// The warning that its users get.
    pub deprecation: Option<String>,
    pub schema: Node,
    /// What field selectors may name, such as `spec.colour`.
    pub selectable_fields: Vec<String>,
    columns: Vec<PrinterColumn>,
}

impl Definition {
    /// `None` until the definition is established.
    pub fn read(definition: &Value) -> Option<Self> {
        let (spec, names) = (&definition["spec"], &definition["status"]["acceptedNames"]);
        if !crate::definition::is_established(definition) {
            return None;
        }
        let described = spec["versions"].items();
        let versions = Vec::from_iter(described.iter().map(|version| Arc::new(Version::read(spec, names, version))));
        Some(Self {
            generation: definition["metadata"]["generation"].integer(),
            short_names: texts(&names["shortNames"]),
            categories: texts(&names["categories"]),
            storage: versions.get(described.iter().position(|version| version["storage"] == true)?)?.clone(),
            versions,
        })
    }

    /// Served or not.
    pub fn version(&self, name: &str) -> Option<&Arc<Version>> {
        self.versions.iter().find(|version| version.name() == name)
    }

    /// Takes an object from whichever version it is in to `target`, with today's defaults and no unknown field.
    pub fn convert(&self, object: &mut Value, target: &Version) -> Result<(), Vec<Cause>> {
        let source = self.versions.iter().find(|version| object["apiVersion"] == version.api_version);
        if let Some(source) = source.filter(|source| source.name() != target.name()) {
            source.conform(object)?;
        }
        object.set("apiVersion", target.api_version.as_str());
        target.conform(object).map(drop)
    }
}

impl Version {
    fn read(spec: &Value, names: &Value, version: &Value) -> Self {
        let identity = Identity::read(spec, names, version);
        let api_version = format!("{}/{}", identity.group, identity.version);
        let standard_warning = || format!("{api_version} {} is deprecated", identity.kind);
        let selectable = version["selectableFields"].items().iter();
        Self {
            list_kind: names["listKind"].text().into(),
            is_served: version["served"] == true,
            deprecation: (version["deprecated"] == true)
                .then(|| version["deprecationWarning"].as_str().map_or_else(standard_warning, Into::into)),
            schema: Node::root(&version["schema"]["openAPIV3Schema"]),
            selectable_fields: selectable
                .map(|field| field["jsonPath"].text().trim_start_matches('.').into())
                .collect(),
            columns: PrinterColumn::read_all(version["additionalPrinterColumns"].items()),
            entry: OnceLock::new(),
            api_version,
            identity,
        }
    }

    /// Such as `v1`.
    pub fn name(&self) -> &str {
        &self.identity.version
    }

    /// Its entry in the registry. Its columns and selectable fields are not there, but here.
    pub fn kind(&self) -> &'static Kind {
        self.entry.get_or_init(|| entry::intern(&self.identity))
    }

    /// Drops unknown fields, fills in defaults and brings metadata to canonical form. Gives the first paths dropped.
    pub fn conform(&self, object: &mut Value) -> Result<Vec<String>, Vec<Cause>> {
        conform::conform(&self.schema, object)
    }

    /// Checks an object that conforms. A value that `old` has too is let through, whatever the schema says by now.
    pub fn validate(&self, object: &Value, old: Option<&Value>) -> Result<(), Vec<Cause>> {
        let mut faults = validate(&self.schema, object, old, "");
        faults.extend(self.identity.scale.iter().flat_map(|scale| scale.faults(object, old)));
        if faults.is_empty() { Ok(()) } else { Err(faults) }
    }
}

/// Whether a default holds nothing that would be dropped from an object.
pub(crate) fn conform_default(node: &Node, default: &mut Value) -> bool {
    conform::conform(node, default).is_ok_and(|unknown| unknown.is_empty())
}

fn texts(list: &Value) -> Vec<String> {
    list.items().iter().map(|item| item.text().to_owned()).collect()
}

/// What a path such as `spec.size` leads to.
pub fn value_at<'a>(object: &'a Value, path: &str) -> &'a Value {
    path.trim_start_matches('.').split('.').fold(object, |at, step| &at[step])
}
