//! The table of a custom kind.

use jiff::Timestamp;
use serde_json::{Value, json};

use super::Version;
use super::path::Path;
use crate::json::Read;
use crate::{Column, table};

#[derive(Debug)]
pub(super) struct PrinterColumn {
    name: Box<str>,
    r#type: Box<str>,
    format: Box<str>,
    description: Box<str>,
    priority: i64,
    path: Option<Path>,
}

impl PrinterColumn {
    /// A version without columns of its own shows its objects' age.
    pub(super) fn read_all(columns: &[Value]) -> Vec<Self> {
        let Column { name, description, .. } = Column::AGE;
        let age = [
            json!({"name": name, "type": "date", "description": description, "jsonPath": ".metadata.creationTimestamp"}),
        ];
        let read = |column: &Value| Self {
            name: column["name"].text().into(),
            r#type: column["type"].text().into(),
            format: column["format"].text().into(),
            description: column["description"].text().into(),
            priority: column["priority"].integer(),
            path: Path::parse(column["jsonPath"].text()),
        };
        if columns.is_empty() { &age } else { columns }.iter().map(read).collect()
    }

    /// `None` where the object has nothing of the column's type.
    fn cell(&self, object: &Value, now: Timestamp) -> Option<Value> {
        let found = self.path.as_ref()?.first(object).filter(|found| !found.is_null())?;
        match &*self.r#type {
            "string" => Some(found.as_str().map_or_else(|| found.to_string(), Into::into).into()),
            "integer" => found.as_i64().or(found.as_f64().map(|number| number as i64)).map(Value::from),
            "number" => found.is_number().then(|| found.clone()),
            "boolean" => found.as_bool().map(Value::from),
            _ => found.is_string().then(|| table::since(found.time(), now).into()),
        }
    }
}

impl Version {
    /// A `Table`'s `columnDefinitions`.
    pub fn columns(&self) -> Value {
        let describe = |PrinterColumn { name, r#type, format, description, priority, .. }: &PrinterColumn| json!({"name": name, "type": r#type, "format": format, "description": description, "priority": priority});
        std::iter::once(json!(Column::NAME)).chain(self.columns.iter().map(describe)).collect()
    }

    pub fn cells(&self, json: &[u8], now: Timestamp) -> Vec<Value> {
        let object = serde_json::from_slice(json).unwrap_or_default();
        let cells = self.columns.iter().map(|column| column.cell(&object, now).unwrap_or_default());
        std::iter::once(table::name(&object)).chain(cells).collect()
    }
}
