//! An object that passes a selector has every value that the selector pins, on which the store's indexes rely.

#![no_main]

use muster_objects::{Selector, names};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let labels = Selector::parse_labels(text);
    assert!(labels.iter().flat_map(Selector::keys).all(|key| names::check_qualified_name(key).is_ok()));
    for selector in [labels, Selector::parse_fields(text)].into_iter().flatten() {
        for value in [None, Some(""), Some("1"), Some("a")] {
            if selector.matches(|_| value) {
                assert!(selector.keys().filter_map(|key| selector.pinned(key)).all(|pinned| Some(pinned) == value));
            }
        }
    }
});
