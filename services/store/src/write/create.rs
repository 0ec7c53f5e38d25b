//! Creating an object.

use muster_kinds::Kind;
use muster_objects::well_known::{NAMESPACES, PERSISTENT_VOLUME_CLAIMS, PODS};
use muster_objects::{ApiError, Cause, Key, names, time};
use muster_proto::v1::CreateRequest;
use serde_json::Value;

use super::update::SYSTEM_METADATA;
use super::{Address, Context, Draft, Part, decode, kind_of, section, set};
use crate::record::text;

/// Five random characters give 14 million names, so even a crowded prefix finds a free one.
const NAME_TRIES: usize = 8;

impl Context<'_> {
    pub(super) fn create(&mut self, request: CreateRequest) -> Result<Draft, ApiError> {
        let (kind, options) = (self.kind(&request.resource)?, request.options.unwrap_or_default());
        let mut object = decode::parse(&request.json)?;
        let mut warnings = self.conform(&mut object, kind, Part::Whole, options.field_validation())?;
        let metadata = &object["metadata"];
        let namespace = namespace_for(kind, &request.namespace, text(&metadata["namespace"]))?;
        let address = Address { kind, key: self.key_for(kind, namespace, metadata) };
        self.authorize_creation(&address, &object)?;
        if !metadata["resourceVersion"].is_null() {
            return Err(ApiError::bad_request("metadata.resourceVersion must not be set on an object to be created"));
        }
        self.check_namespace_is_open(&address)?;

        let name = &*address.key.name;
        let metadata = section(&mut object, "metadata");
        metadata.retain(|field, _| !SYSTEM_METADATA.contains(&field.as_str()));
        set(metadata, "name", Some(name).filter(|name| !name.is_empty()));
        set(metadata, "namespace", kind.namespaced.then_some(&*address.key.namespace));
        set(metadata, "uid", uuid::Uuid::new_v4().to_string());
        set(metadata, "creationTimestamp", time::format(self.now));
        set(metadata, "generation", kind.has_generation.then_some(1));
        if kind.resource == PODS {
            self.give_account(&address.key, &mut object)?;
            self.fill_priority(name, &mut object)?;
            muster_kinds::tolerate_trouble(&mut object, self.policy.toleration_seconds());
            muster_kinds::fill_from_limit_ranges(&mut object, &self.limit_ranges(&address)?);
        } else if kind.resource == PERSISTENT_VOLUME_CLAIMS {
            self.fill_storage_class(&mut object)?;
        }
        warnings.extend(kind.prepare_create(&mut object).map_err(|causes| ApiError::invalid(kind.kind, name, causes))?);
        if self.get(kind, &address.key).is_some() {
            return Err(ApiError::already_exists(kind.resource, name));
        }
        Ok(Draft { address, before: None, object, warnings, options, part: Part::Whole })
    }

    fn key_for(&mut self, kind: &Kind, namespace: &str, metadata: &Value) -> Key {
        let (mut key, prefix) = (Key::new(namespace, text(&metadata["name"])), text(&metadata["generateName"]));
        if key.name.is_empty() && !prefix.is_empty() {
            for _ in 0..NAME_TRIES {
                key.name = names::generate(prefix, self.random).into();
                if self.get(kind, &key).is_none() {
                    break;
                }
            }
        }
        key
    }

    fn check_namespace_is_open(&self, Address { kind, key }: &Address) -> Result<(), ApiError> {
        if !kind.namespaced {
            return Ok(());
        }
        match self.get(kind_of(NAMESPACES)?, &Key::cluster_wide(&key.namespace)) {
            None => Err(ApiError::not_found(NAMESPACES, &key.namespace)),
            Some(namespace) if namespace.is_deleting => {
                let why = format!(
                    "unable to create new content in namespace {} because it is being terminated",
                    key.namespace
                );
                let causes = vec![Cause::new("NamespaceTerminating", "metadata.namespace", &why)];
                Err(ApiError { causes, ..ApiError::forbidden(kind.resource, &key.name, why) })
            }
            Some(_) => Ok(()),
        }
    }
}

/// The namespace that the request and the object name between them.
pub(super) fn namespace_for<'a>(kind: &Kind, requested: &'a str, own: &'a str) -> Result<&'a str, ApiError> {
    match (requested, own) {
        _ if !kind.namespaced => Ok(""),
        ("", "") => Err(ApiError::bad_request(format_args!("a {} needs a namespace", kind.kind))),
        ("", only) | (only, "") => Ok(only),
        _ if requested == own => Ok(own),
        _ => Err(ApiError::bad_request(format_args!(
            "metadata.namespace is {own:?}, but the request is for {requested:?}"
        ))),
    }
}
