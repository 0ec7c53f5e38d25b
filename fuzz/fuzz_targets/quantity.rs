//! A quantity prints as text that reads back the same, and no conversion changes its sign.

#![no_main]

use muster_objects::Quantity;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let Ok(quantity) = text.parse::<Quantity>() else { return };
    assert_eq!(quantity.to_string().parse(), Ok(quantity));
    for is_negative in [quantity.units() < 0, quantity.millis() < 0, quantity.wide_millis() < 0] {
        assert_eq!(is_negative, quantity.is_negative());
    }
});
