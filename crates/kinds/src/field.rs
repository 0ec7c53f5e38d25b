//! A place in the object under validation, to which faults are reported.
//!
//! A path is a chain of references on the stack. It becomes text only when something is wrong.

use std::cell::RefCell;
use std::fmt::{self, Display};
use std::ops::RangeInclusive;

use muster_objects::Cause;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

/// Far more than an error shows. A large object could otherwise cost many times its size in faults.
const MAX_FAULTS: usize = 100;

pub struct Field<'a> {
    /// `None` at the object's root.
    step: Option<(&'a Field<'a>, Step<'a>)>,
    faults: &'a RefCell<Vec<Cause>>,
}

enum Step<'a> {
    Child(&'a str),
    Index(usize),
    Key(&'a str),
}

/// Runs a validation from an object's root, and gathers its faults.
pub fn check(validate: impl FnOnce(&Field)) -> Result<(), Vec<Cause>> {
    let faults = RefCell::default();
    validate(&Field { step: None, faults: &faults });
    let faults = faults.into_inner();
    if faults.is_empty() { Ok(()) } else { Err(faults) }
}

/// Lends the place `prefix`, or the root if that is empty, to a walk that names places but reports no faults.
pub fn at_root(prefix: &str, walk: impl FnOnce(&Field)) {
    let root = Field { step: None, faults: &RefCell::default() };
    if prefix.is_empty() { walk(&root) } else { walk(&root.child(prefix)) }
}

impl Field<'_> {
    pub fn child<'a>(&'a self, name: &'a str) -> Field<'a> {
        Field { step: Some((self, Step::Child(name))), faults: self.faults }
    }

    pub fn index(&self, index: usize) -> Field<'_> {
        Field { step: Some((self, Step::Index(index))), faults: self.faults }
    }

    pub fn key<'a>(&'a self, key: &'a str) -> Field<'a> {
        Field { step: Some((self, Step::Key(key))), faults: self.faults }
    }

    /// Pairs each entry of the list here with its place.
    pub fn each<T: IntoIterator>(&self, list: T) -> impl Iterator<Item = (T::Item, Field<'_>)> {
        list.into_iter().enumerate().map(|(index, item)| (item, self.index(index)))
    }

    /// The typed form of the value here. An absent value is the type's default.
    pub fn decode<T: DeserializeOwned + Default>(&self, value: &Value) -> Option<T> {
        if value.is_null() {
            return Some(T::default());
        }
        T::deserialize(value).map_err(|error| self.report(|| Cause::new("FieldValueTypeInvalid", self, error))).ok()
    }

    fn report(&self, cause: impl FnOnce() -> Cause) {
        let mut faults = self.faults.borrow_mut();
        if faults.len() < MAX_FAULTS {
            faults.push(cause());
        }
    }

    pub fn required(&self, why: &str) {
        self.report(|| Cause::required(self, why));
    }

    pub fn invalid(&self, value: impl Serialize, why: impl Display) {
        self.report(|| Cause::invalid(self, value, why));
    }

    pub fn unsupported(&self, value: &str, supported: &[&str]) {
        self.report(|| Cause::unsupported(self, value, supported));
    }

    pub fn duplicate(&self, value: impl Serialize) {
        self.report(|| Cause::duplicate(self, value));
    }

    pub fn not_found(&self, value: &str) {
        self.report(|| Cause::not_found(self, value));
    }

    pub fn forbidden(&self, why: impl Display) {
        self.report(|| Cause::forbidden(self, why));
    }

    pub fn too_long(&self, max_bytes: usize) {
        self.report(|| Cause::new("FieldValueTooLong", self, format_args!("Too long: the limit is {max_bytes} bytes")));
    }

    /// The text must pass a check of its syntax.
    pub fn spelled(&self, text: &str, check: impl Fn(&str) -> Result<(), &'static str>) {
        if let Err(why) = check(text) {
            self.invalid(text, why);
        }
    }

    /// As [`Self::spelled`], where an empty text is a missing one.
    pub fn present_and_spelled(&self, text: &str, check: impl Fn(&str) -> Result<(), &'static str>) {
        if self.present(text) {
            self.spelled(text, check);
        }
    }

    pub fn spelled_if_set(&self, text: &Option<String>, check: impl Fn(&str) -> Result<(), &'static str>) {
        if !text_of(text).is_empty() {
            self.spelled(text_of(text), check);
        }
    }

    pub fn spelled_unless_blank(&self, text: &Value, check: impl Fn(&str) -> Result<(), &'static str>) {
        if let Some(text) = text.as_str().filter(|text| !text.is_empty()) {
            self.spelled(text, check);
        }
    }

    /// The list must be no longer than `limit`. Gives it back, or nothing if it is too long to look into.
    pub fn at_most<'l>(&self, list: &'l [Value], limit: usize) -> &'l [Value] {
        if list.len() <= limit {
            return list;
        }
        let why = format_args!("Too many: {}: must have at most {limit} items", list.len());
        self.report(|| Cause::new("FieldValueTooMany", self, why));
        &[]
    }

    /// The text must not be empty. Returns whether that holds.
    pub fn present(&self, text: &str) -> bool {
        if text.is_empty() {
            self.required("");
        }
        !text.is_empty()
    }

    pub fn one_of(&self, text: &str, supported: &[&str]) {
        if !supported.contains(&text) {
            self.unsupported(text, supported);
        }
    }

    pub fn one_of_if_set(&self, text: &Option<String>, supported: &[&str]) {
        if !text_of(text).is_empty() {
            self.one_of(text_of(text), supported);
        }
    }

    pub fn within(&self, number: Option<impl Into<i64>>, range: RangeInclusive<i64>) {
        if let Some(number) = number.map(Into::into).filter(|number| !range.contains(number)) {
            self.invalid(number, format_args!("must be from {} to {}", range.start(), range.end()));
        }
    }

    pub fn not_negative(&self, number: Option<impl Into<i64>>) {
        if let Some(number) = number.map(Into::into).filter(|number| *number < 0) {
            self.invalid(number, "must be greater than or equal to 0");
        }
    }
}

impl Display for Field<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.step {
            None => Ok(()),
            Some((Field { step: None, .. }, Step::Child(name))) => out.write_str(name),
            Some((parent, Step::Child(name))) => write!(out, "{parent}.{name}"),
            Some((parent, Step::Index(index))) => write!(out, "{parent}[{index}]"),
            Some((parent, Step::Key(key))) => write!(out, "{parent}[{}]", key.escape_debug()),
        }
    }
}

/// Kubernetes treats an absent text as an empty one.
pub fn text_of(text: &Option<String>) -> &str {
    text.as_deref().unwrap_or_default()
}

/// Kubernetes treats an absent list as an empty one.
pub fn list_of<T>(list: &Option<Vec<T>>) -> &[T] {
    list.as_deref().unwrap_or_default()
}
