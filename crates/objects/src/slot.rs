//! Slots. A lost pod and the spare that covers it share one, and count once wherever replicas are counted.

use std::collections::BTreeMap;

use serde::Deserialize;

/// A pod's annotations about slots, without the others.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct SlotMarks {
    #[serde(rename = "muster.io/slot")]
    pub slot: Option<Box<str>>,
    /// The name of the pod that this spare covers.
    #[serde(rename = "muster.io/covers")]
    pub covers: Option<Box<str>>,
    #[serde(rename = "muster.io/cover")]
    pub cover: Option<Box<str>>,
}

impl SlotMarks {
    /// The slot of the pod that has these marks and this UID.
    pub fn slot_of<'a>(&'a self, uid: &'a str) -> &'a str {
        self.slot.as_deref().unwrap_or(uid)
    }

    pub fn is_spare(&self) -> bool {
        self.covers.is_some()
    }

    /// A workload or its template may say so too. Whoever writes `False` means the same.
    pub fn refuses_cover(&self) -> bool {
        self.cover.as_deref().is_some_and(|value| value.eq_ignore_ascii_case("false"))
    }
}

/// Gathers pods by slot, in an order that depends only on the input. A slot is ready, or available, if any of its pods is.
pub fn by_slot<'a, T>(pods: impl IntoIterator<Item = T>, slot_of: impl Fn(&T) -> &'a str) -> Vec<Vec<T>> {
    let mut slots = BTreeMap::<&str, Vec<T>>::new();
    for pod in pods {
        slots.entry(slot_of(&pod)).or_insert_with(|| Vec::with_capacity(1)).push(pod);
    }
    slots.into_values().collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;
    use crate::well_known::{COVER_ANNOTATION, COVERS_ANNOTATION, SLOT_ANNOTATION};

    #[test]
    fn a_spare_shares_the_slot_of_the_pod_that_it_covers() {
        let spare: SlotMarks =
            from_value(json!({SLOT_ANNOTATION: "a", COVERS_ANNOTATION: "web-a", COVER_ANNOTATION: "False"})).unwrap();
        let plain = SlotMarks::default();
        assert!(spare.is_spare() && spare.refuses_cover() && !plain.is_spare() && !plain.refuses_cover());
        let slots = by_slot([("a", &plain), ("b", &plain), ("c", &spare)], |(uid, marks)| marks.slot_of(uid));
        assert_eq!(slots, [vec![("a", &plain), ("c", &spare)], vec![("b", &plain)]]);
    }
}
