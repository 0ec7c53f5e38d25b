//! Lays out the server's tables as aligned text.

use serde_json::Value;

use crate::discovery::Resource;
use crate::output::{items, printable, text};

const GAP: usize = 3;
/// Rows that come later cannot move those already printed, so short columns leave some room to grow.
const MIN_WIDTH: usize = 3;
/// One long message should not pad every other row to its length.
const MAX_WIDTH: usize = 300;

#[derive(Clone, Copy, Default)]
pub struct Style {
    pub wide: bool,
    pub with_headers: bool,
    pub with_namespace: bool,
    pub with_kind: bool,
    pub with_labels: bool,
}

/// The layout of one resource's rows. It lasts through a watch, whose later events define no columns.
pub struct Layout<'a> {
    resource: &'a Resource,
    style: Style,
    columns: Vec<Value>,
    widths: Vec<usize>,
}

impl<'a> Layout<'a> {
    pub fn new(resource: &'a Resource, style: Style) -> Self {
        let style = Style { with_namespace: style.with_namespace && resource.namespaced, ..style };
        Self { resource, style, columns: Vec::new(), widths: Vec::new() }
    }

    /// The rows of these tables, under a header if they are the first.
    pub fn render(&mut self, tables: &[Value]) -> String {
        if let Some(columns) = tables.iter().map(|table| items(&table["columnDefinitions"])).find(|it| !it.is_empty()) {
            self.columns = columns.to_vec();
        }
        let mut lines: Vec<_> =
            tables.iter().flat_map(|table| items(&table["rows"])).map(|row| self.cells(row)).collect();
        if !lines.is_empty() && std::mem::take(&mut self.style.with_headers) {
            lines.insert(0, self.headers());
        }
        for line in &lines {
            self.widths.resize(self.widths.len().max(line.len()), MIN_WIDTH);
            for (width, cell) in self.widths.iter_mut().zip(line) {
                *width = cell.chars().count().clamp(*width, MAX_WIDTH);
            }
        }
        let padded = |(cell, width): (&String, &usize)| format!("{cell:width$}{:GAP$}", "");
        let aligned = lines.iter().map(|line| line.iter().zip(&self.widths).map(padded).collect::<String>());
        aligned.map(|line| format!("{}\n", line.trim_end())).collect()
    }

    fn shown_columns(&self) -> impl Iterator<Item = (usize, &Value)> {
        self.columns.iter().enumerate().filter(|(_, column)| self.style.wide || column["priority"].as_i64() <= Some(0))
    }

    fn headers(&self) -> Vec<String> {
        let names = self.shown_columns().map(|(_, column)| text(&column["name"]).to_uppercase());
        self.line("NAMESPACE", names, "LABELS".into())
    }

    fn cells(&self, row: &Value) -> Vec<String> {
        let cells = self.shown_columns().map(|(index, column)| match &row["cells"][index] {
            Value::String(name) if self.style.with_kind && column["format"] == "name" => self.resource.label(name),
            Value::String(cell) => cell.clone(),
            Value::Null => "<none>".into(),
            other => other.to_string(),
        });
        let metadata = &row["object"]["metadata"];
        let labels = metadata["labels"].as_object().into_iter().flatten();
        let labels = labels.map(|(key, value)| format!("{key}={}", text(value))).collect::<Vec<_>>().join(",");
        self.line(text(&metadata["namespace"]), cells, if labels.is_empty() { "<none>".into() } else { labels })
    }

    fn line(&self, namespace: &str, middle: impl Iterator<Item = String>, labels: String) -> Vec<String> {
        let namespace = self.style.with_namespace.then(|| namespace.to_owned());
        namespace.into_iter().chain(middle).chain(self.style.with_labels.then_some(labels)).map(printable).collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn pods() -> Resource {
        serde_json::from_value(json!({"name": "pods", "kind": "Pod", "namespaced": true})).unwrap()
    }

    fn table() -> Value {
        json!({
            "columnDefinitions": [{"name": "Name", "format": "name"}, {"name": "Node", "priority": 1}, {"name": "Count"}],
            "rows": [{"cells": ["web-abcde", "n\u{1b}", 3], "object": {"metadata": {"namespace": "shop"}}}],
        })
    }

    #[test]
    fn later_rows_line_up_under_the_one_header() {
        let pods = pods();
        let mut layout = Layout::new(&pods, Style { with_headers: true, ..Style::default() });
        assert_eq!(layout.render(&[table()]), "NAME        COUNT\nweb-abcde   3\n");
        assert_eq!(layout.render(&[json!({"rows": [{"cells": ["db", "n", 10]}]})]), "db          10\n");
    }

    #[test]
    fn a_style_adds_columns_and_cells_are_escaped() {
        let style = Style { wide: true, with_namespace: true, with_kind: true, with_labels: true, with_headers: false };
        assert_eq!(Layout::new(&pods(), style).render(&[table()]), "shop   pod/web-abcde   n\\u{1b}   3     <none>\n");
    }
}
