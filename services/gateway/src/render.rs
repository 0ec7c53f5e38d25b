//! Writes stored objects in the form that a client asked for: whole, as bare metadata, or as rows of a table.

use std::borrow::Cow;
use std::io::Write;

use bytes::Bytes;
use jiff::Timestamp;
use muster_kinds::{Alias, Kind};
use muster_objects::ApiError;
use muster_proto::v1::Object;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::catalog::Part;
use crate::definitions::Custom;
use crate::negotiate::{Form, RowObject};
use crate::route::Address;

const META_VERSION: &str = "meta.k8s.io/v1";
const METADATA_KIND: &str = "PartialObjectMetadata";
const LIST_END: &[u8] = b"]}";

#[derive(Clone)]
pub struct Renderer {
    custom: Option<Custom>,
    kind: &'static Kind,
    form: Form,
}

/// A list that is being written. Its text can be taken in pieces.
pub struct List {
    renderer: Renderer,
    text: Vec<u8>,
    is_empty: bool,
}

impl Renderer {
    pub fn new(kind: &'static Kind, form: Form) -> Self {
        Self { custom: None, kind, form }
    }

    pub fn of(address: &Address, form: Form) -> Self {
        match address.part {
            Some(Part::Scale) => Self::new(&muster_kinds::SCALE, form),
            _ => Self { custom: address.custom.clone(), ..Self::new(address.kind, form) },
        }
    }

    fn present<'a>(&self, json: &'a [u8]) -> Result<Cow<'a, [u8]>, ApiError> {
        match (&self.custom, Alias::of(self.kind)) {
            _ if self.form == Form::Metadata => Ok(json.into()),
            (Some(custom), _) => custom.present(json),
            (_, Some(alias)) => {
                let mut object = read_stored(json)?;
                alias.show(&mut object);
                serde_json::to_vec(&object).map(Cow::from).map_err(ApiError::internal)
            }
            _ => Ok(json.into()),
        }
    }

    /// An alias has the columns of the stored kind, and a custom version has its own.
    fn cells(&self, stored: &[u8], presented: &[u8]) -> Vec<Value> {
        let now = Timestamp::now();
        self.custom.as_ref().map_or_else(|| self.kind.cells(stored, now), |custom| custom.version.cells(presented, now))
    }

    pub fn object(&self, object: &Object) -> Result<Bytes, ApiError> {
        match self.form {
            Form::Object => Ok(match self.present(&object.json)? {
                Cow::Borrowed(_) => object.json.clone(),
                Cow::Owned(json) => json.into(),
            }),
            Form::Metadata => {
                let mut text = Vec::new();
                write_metadata(&mut text, &object.json).map(|()| text.into())
            }
            Form::Table(_) => {
                let mut table = self.list(object.resource_version, "");
                table.push(&object.json).map(|()| table.finish())
            }
        }
    }

    pub fn list(&self, version: u64, continue_token: &str) -> List {
        self.page(version, continue_token, 0)
    }

    /// `remaining` is zero if it is not known.
    pub fn page(&self, version: u64, continue_token: &str, remaining: u64) -> List {
        let mut metadata = json!({"resourceVersion": version.to_string()});
        if remaining > 0 {
            metadata["remainingItemCount"] = remaining.into();
        }
        if !continue_token.is_empty() {
            metadata["continue"] = continue_token.into();
        }
        let (api_version, kind) = self.object_type();
        let head = match (self.form, &self.custom) {
            (Form::Table(_), custom) => {
                let columns =
                    custom.as_ref().map_or_else(|| json!(self.kind.columns), |custom| custom.version.columns());
                format!(r#""kind":"Table","metadata":{metadata},"columnDefinitions":{columns},"rows":["#)
            }
            (Form::Object, Some(custom)) => {
                format!(r#""kind":{},"metadata":{metadata},"items":["#, json!(custom.version.list_kind))
            }
            _ => format!(r#""kind":"{kind}List","metadata":{metadata},"items":["#),
        };
        List {
            renderer: self.clone(),
            text: format!(r#"{{"apiVersion":"{api_version}",{head}"#).into(),
            is_empty: true,
        }
    }

    /// The object of a `BOOKMARK` event, which has nothing but metadata.
    pub fn bookmark(&self, metadata: Value) -> Value {
        let (api_version, kind) = self.object_type();
        let version = json!({"resourceVersion": metadata["resourceVersion"]});
        let object = json!({"apiVersion": api_version, "kind": kind, "metadata": metadata});
        match self.form {
            Form::Table(_) => json!({
                "apiVersion": META_VERSION, "kind": "Table", "metadata": version, "rows": [{"cells": [], "object": object}],
            }),
            _ => object,
        }
    }

    fn object_type(&self) -> (&'static str, &'static str) {
        match self.form {
            Form::Object => (self.kind.api_version, self.kind.kind),
            Form::Metadata | Form::Table(_) => (META_VERSION, METADATA_KIND),
        }
    }
}

impl List {
    pub fn push(&mut self, stored: &[u8]) -> Result<(), ApiError> {
        let (text, object) = (&mut self.text, &*self.renderer.present(stored)?);
        if !std::mem::take(&mut self.is_empty) {
            text.push(b',');
        }
        match self.renderer.form {
            Form::Object => text.extend_from_slice(object),
            Form::Metadata => write_metadata(text, object)?,
            Form::Table(carried) => {
                text.extend_from_slice(br#"{"cells":"#);
                write_json(text, &self.renderer.cells(stored, object))?;
                text.extend_from_slice(br#","object":"#);
                match carried {
                    RowObject::None => text.extend_from_slice(b"null"),
                    RowObject::Metadata => write_metadata(text, object)?,
                    RowObject::Object => text.extend_from_slice(object),
                }
                text.push(b'}');
            }
        }
        Ok(())
    }

    pub fn bytes_held(&self) -> usize {
        self.text.len()
    }

    /// The text since the last piece.
    pub fn take_piece(&mut self) -> Bytes {
        std::mem::take(&mut self.text).into()
    }

    pub fn finish(mut self) -> Bytes {
        self.text.extend_from_slice(LIST_END);
        self.take_piece()
    }
}

fn write_json(text: &mut Vec<u8>, value: &impl Serialize) -> Result<(), ApiError> {
    serde_json::to_writer(text, value).map_err(ApiError::internal)
}

fn write_metadata(text: &mut Vec<u8>, object: &[u8]) -> Result<(), ApiError> {
    #[derive(Deserialize)]
    struct Partial<'a> {
        #[serde(borrow)]
        metadata: &'a RawValue,
    }
    let Partial { metadata } = read_stored(object)?;
    write!(text, r#"{{"apiVersion":"{META_VERSION}","kind":"{METADATA_KIND}","metadata":{metadata}}}"#)
        .map_err(ApiError::internal)
}

/// A view of an object that came from the store.
pub fn read_stored<'a, T: Deserialize<'a>>(object: &'a [u8]) -> Result<T, ApiError> {
    serde_json::from_slice(object)
        .map_err(|error| ApiError::internal(format_args!("a stored object is unreadable: {error}")))
}

#[cfg(test)]
pub mod tests {
    use super::*;

    pub fn namespace(name: &str, version: u64) -> Object {
        let metadata =
            json!({"name": name, "resourceVersion": version.to_string(), "creationTimestamp": "2026-01-01T00:00:00Z"});
        let object =
            json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata, "status": {"phase": "Active"}});
        Object { json: object.to_string().into(), resource_version: version }
    }

    pub fn renderer(form: Form) -> Renderer {
        Renderer::new(crate::catalog::find("v1", "namespaces").unwrap(), form)
    }

    fn listed(form: Form, names: &[&str]) -> Value {
        let mut list = renderer(form).list(9, "to\"ken");
        let mut text = Vec::new();
        for name in names {
            text.extend(list.take_piece());
            list.push(&namespace(name, 1).json).unwrap();
        }
        text.extend(list.finish());
        serde_json::from_slice(&text).unwrap()
    }

    #[test]
    fn a_list_taken_in_pieces_is_one_document() {
        let list = listed(Form::Object, &["a", "b"]);
        assert_eq!((&list["apiVersion"], &list["kind"]), (&json!("v1"), &json!("NamespaceList")));
        assert_eq!(list["metadata"], json!({"resourceVersion": "9", "continue": "to\"ken"}));
        assert_eq!(list["items"][1], read_stored::<Value>(&namespace("b", 1).json).unwrap());
        assert_eq!(listed(Form::Object, &[])["items"], json!([]));
    }

    #[test]
    fn bare_metadata_leaves_out_all_else() {
        let list = listed(Form::Metadata, &["a"]);
        assert_eq!(list["kind"], "PartialObjectMetadataList");
        let item = list["items"][0].as_object().unwrap();
        assert_eq!(item.keys().collect::<Vec<_>>(), ["apiVersion", "kind", "metadata"]);
        assert_eq!((&item["kind"], &item["metadata"]["name"]), (&json!(METADATA_KIND), &json!("a")));
    }

    #[test]
    fn a_table_has_a_cell_for_each_column_and_rows_carry_what_was_asked() {
        let cases = [
            (RowObject::None, json!(null)),
            (RowObject::Metadata, json!(METADATA_KIND)),
            (RowObject::Object, json!("Namespace")),
        ];
        for (carried, kind) in cases {
            let table = listed(Form::Table(carried), &["a", "b"]);
            let columns: Vec<_> =
                table["columnDefinitions"].as_array().unwrap().iter().map(|each| &each["name"]).collect();
            assert_eq!(columns, ["Name", "Status", "Age"]);
            let cells = table["rows"][1]["cells"].as_array().unwrap();
            assert_eq!((cells.len(), &cells[0], &cells[1]), (3, &json!("b"), &json!("Active")));
            assert_eq!(table["rows"][1]["object"]["kind"], kind);
        }
    }

    #[test]
    fn the_table_of_one_object_has_its_version_to_watch_from() {
        let table = renderer(Form::Table(RowObject::Metadata)).object(&namespace("a", 7)).unwrap();
        assert_eq!(read_stored::<Value>(&table).unwrap()["metadata"], json!({"resourceVersion": "7"}));
    }
}
