//! The compiled form of `fields.txt`. The build script makes every index here, so none can be out of range.

include!(concat!(env!("OUT_DIR"), "/table.rs"));

/// A start and a length in `TEXT`.
#[derive(Clone, Copy)]
pub struct Text(u16, u8);

impl Text {
    pub fn get(self) -> &'static str {
        &TEXT[usize::from(self.0)..][..usize::from(self.1)]
    }
}

/// What a value may be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    Bool,
    Int32,
    Int64,
    Double,
    String,
    /// A string in base64.
    Bytes,
    Quantity,
    Time,
    MicroTime,
    IntOrString,
    /// Any JSON, which protobuf carries as text.
    Any,
    /// A part of a custom resource's schema that has several JSON forms.
    Union,
    List(Element),
    Map(Element),
    Struct(TypeId),
}

/// What a list or map holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Element(u16);

impl Element {
    pub fn shape(self) -> Shape {
        ELEMENTS[usize::from(self.0)]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TypeId(u16);

impl TypeId {
    pub fn of_kind(api_version: &str, kind: &str) -> Option<Self> {
        let found =
            KINDS.binary_search_by_key(&(kind, api_version), |id| (id.get().kind.get(), id.get().api_version.get()));
        found.ok().map(|index| KINDS[index])
    }

    pub fn named(name: &str) -> Option<Self> {
        let index = TYPES.binary_search_by_key(&name, |each| each.name.get()).ok()?;
        index.try_into().ok().map(Self)
    }

    pub fn get(self) -> &'static Type {
        &TYPES[usize::from(self.0)]
    }

    /// Sorted by name.
    pub fn fields(self) -> &'static [Field] {
        &FIELDS[usize::from(self.get().first_field)..][..usize::from(self.get().field_count)]
    }

    pub fn field(self, name: &str) -> Option<&'static Field> {
        let fields = self.fields();
        fields.binary_search_by_key(&name, |field| field.name.get()).ok().map(|index| &fields[index])
    }
}

pub struct Type {
    /// Such as `api.core.v1.Pod`.
    pub name: Text,
    /// Empty, as the kind is, unless the type is a whole object.
    pub api_version: Text,
    pub kind: Text,
    first_field: u16,
    field_count: u8,
    /// Whether one manager owns all of its fields or none.
    pub atomic: bool,
}

pub struct Field {
    pub name: Text,
    pub shape: Shape,
    /// The protobuf number, after those of any messages that JSON inlines, padded with zeros.
    pub numbers: [u8; 3],
    pub zero: Zero,
    pub required: bool,
    /// Whether protobuf holds this list as the first field of a message.
    pub wrapped: bool,
    merge: u8,
}

impl Field {
    pub fn merge(&self) -> &'static Merge {
        &MERGES[usize::from(self.merge)]
    }
}

/// How Go's JSON treats a field's zero value.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Zero {
    /// It means unset, and is left out.
    Omitted,
    /// It means unset, and is written all the same.
    Written,
    /// The field is a pointer, so zero and unset differ.
    Distinct,
}

/// How a field's value combines with a patch. Each is empty if unset, and several values are joined by commas.
pub struct Merge {
    pub strategy: Text,
    pub key: Text,
    pub list_type: Text,
    pub list_keys: Text,
    pub map_type: Text,
}
