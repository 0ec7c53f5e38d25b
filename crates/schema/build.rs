//! Turns `fields.txt` into static arrays. They refer to each other by index and hold no pointers, so the loader
//! never touches them, and processes share the few pages that they use.

use std::collections::BTreeMap;
use std::error::Error;
use std::path::Path;
use std::{env, fs};

type Line<'a> = Vec<&'a str>;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=fields.txt");
    let table = fs::read_to_string("fields.txt")?;
    let mut types: Vec<(Line, Vec<Line>)> = Vec::new();
    for line in table.lines().filter(|line| !line.starts_with('#')) {
        let words = line.split_whitespace().collect();
        match types.last_mut() {
            Some((_, fields)) if line.starts_with(' ') => fields.push(words),
            _ => types.push((words, Vec::new())),
        }
    }
    let mut arrays = Arrays { type_names: types.iter().map(|(header, _)| header[0]).collect(), ..Arrays::default() };
    for (header, fields) in &types {
        arrays.add_type(header, fields)?;
    }
    Ok(fs::write(Path::new(&env::var("OUT_DIR")?).join("table.rs"), arrays.source())?)
}

fn fact<'a>(line: &Line<'a>, name: &str) -> &'a str {
    line.iter().find_map(|word| word.strip_prefix(name)?.strip_prefix('=')).unwrap_or_default()
}

/// Each array's elements, as Rust expressions.
#[derive(Default)]
struct Arrays<'a> {
    type_names: Vec<&'a str>,
    text: String,
    text_starts: BTreeMap<&'a str, usize>,
    types: Vec<String>,
    fields: Vec<String>,
    elements: Vec<String>,
    merges: Vec<String>,
    kinds: BTreeMap<(&'a str, &'a str), usize>,
}

impl<'a> Arrays<'a> {
    fn add_type(&mut self, header: &Line<'a>, fields: &[Line<'a>]) -> Result<(), String> {
        let (api_version, kind) = fact(header, "kind").rsplit_once('/').unwrap_or_default();
        if !kind.is_empty() {
            self.kinds.insert((kind, api_version), self.types.len());
        }
        let [name, api_version, kind] = [header[0], api_version, kind].map(|text| self.text(text));
        let (first, count, atomic) = (self.fields.len(), fields.len(), header.contains(&"atomic"));
        self.types.push(format!(
            "Type {{ name: {name}, api_version: {api_version}, kind: {kind}, \
             first_field: {first}, field_count: {count}, atomic: {atomic} }}"
        ));
        fields.iter().try_for_each(|field| self.add_field(field))
    }

    fn add_field(&mut self, line: &Line<'a>) -> Result<(), String> {
        let (name, shape) = (self.text(line[0]), self.shape(line[2])?);
        let mut numbers: Vec<u8> = line[1].split('.').filter_map(|number| number.parse().ok()).collect();
        numbers.resize(numbers.len().max(3), 0);
        let has = |flag| line[3..].contains(&flag);
        let (required, wrapped) = (has("required"), has("wrapped"));
        let zero = match (has("pointer"), has("always")) {
            (true, _) => "Distinct",
            (_, true) => "Written",
            _ => "Omitted",
        };
        let markers = ["patchStrategy", "patchMergeKey", "listType", "listMapKey", "mapType"];
        let [strategy, key, list_type, list_keys, map_type] = markers.map(|marker| self.text(fact(line, marker)));
        let merge = format!(
            "Merge {{ strategy: {strategy}, key: {key}, \
             list_type: {list_type}, list_keys: {list_keys}, map_type: {map_type} }}"
        );
        let merge = index_of(&mut self.merges, merge);
        self.fields.push(format!(
            "Field {{ name: {name}, shape: {shape}, numbers: {numbers:?}, zero: Zero::{zero}, \
             required: {required}, wrapped: {wrapped}, merge: {merge} }}"
        ));
        Ok(())
    }

    fn shape(&mut self, shape: &str) -> Result<String, String> {
        for (prefix, variant) in [("[]", "List"), ("{}", "Map")] {
            if let Some(element) = shape.strip_prefix(prefix) {
                let element = self.shape(element)?;
                return Ok(format!("Shape::{variant}(Element({}))", index_of(&mut self.elements, element)));
            }
        }
        if !shape.contains('.') {
            return Ok(format!("Shape::{}{}", shape[..1].to_uppercase(), &shape[1..]));
        }
        let index = self.type_names.binary_search(&shape).map_err(|_| format!("fields.txt has no type {shape}"))?;
        Ok(format!("Shape::Struct(TypeId({index}))"))
    }

    fn text(&mut self, text: &'a str) -> String {
        let start = *self.text_starts.entry(text).or_insert_with(|| {
            self.text.push_str(text);
            self.text.len() - text.len()
        });
        format!("Text({start}, {})", text.len())
    }

    fn source(&self) -> String {
        let array = |name: &str, element: &str, items: &[String]| {
            format!("static {name}: [{element}; {}] = [\n{}\n];\n", items.len(), items.join(",\n"))
        };
        let kinds: Vec<_> = self.kinds.values().map(|index| format!("TypeId({index})")).collect();
        [
            format!("static TEXT: &str = {:?};\n", self.text),
            array("TYPES", "Type", &self.types),
            array("FIELDS", "Field", &self.fields),
            array("ELEMENTS", "Shape", &self.elements),
            array("MERGES", "Merge", &self.merges),
            array("KINDS", "TypeId", &kinds),
        ]
        .concat()
    }
}

fn index_of(items: &mut Vec<String>, item: String) -> usize {
    items.iter().position(|each| *each == item).unwrap_or_else(|| {
        items.push(item);
        items.len() - 1
    })
}
