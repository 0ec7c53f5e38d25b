//! Kubernetes quantities, such as `250m` and `1.5Gi`.

use std::fmt;
use std::str::FromStr;

use serde::de::{Deserializer, Error};
use serde::{Deserialize, Serialize, Serializer};

const NANOS: i128 = 1_000_000_000;
/// Kubernetes caps magnitudes at the largest 64-bit integer.
const MAX_NANOS: i128 = i64::MAX as i128 * NANOS;
const DECIMAL_SUFFIXES: [&str; 10] = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"];
const BINARY_SUFFIXES: [&str; 7] = ["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];
/// Far more than anyone writes, and it bounds the work of parsing.
const MAX_LENGTH: usize = 128;

/// An exact amount, in steps of 10⁻⁹. It prints in canonical form, in the notation that it was written in.
#[derive(Clone, Copy, Debug)]
pub struct Quantity {
    nanos: i128,
    notation: Notation,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Notation {
    Decimal,
    Binary,
    Exponent,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("must be a quantity: a number with an optional suffix, such as 250m, 2 or 512Mi")]
pub struct InvalidQuantity;

impl Quantity {
    /// A count, such as a number of pods.
    pub fn from_units(units: i64) -> Self {
        Self { nanos: i128::from(units) * NANOS, notation: Notation::Decimal }
    }

    /// Thousandths, such as of a CPU.
    pub fn from_millis(millis: i64) -> Self {
        Self { nanos: i128::from(millis) * 1_000_000, notation: Notation::Decimal }
    }

    /// A size, which prints with a binary suffix where one fits exactly.
    pub fn from_bytes(bytes: i64) -> Self {
        Self { notation: Notation::Binary, ..Self::from_units(bytes) }
    }

    /// As [`Self::from_millis`], for a sum that may need more than 64 bits. It is capped like any quantity.
    pub fn from_wide_millis(millis: i128) -> Self {
        Self { nanos: millis.saturating_mul(1_000_000).clamp(-MAX_NANOS, MAX_NANOS), notation: Notation::Decimal }
    }

    pub fn in_notation_of(self, other: Self) -> Self {
        Self { notation: other.notation, ..self }
    }

    /// Thousandths, rounded up, and exact for any magnitude.
    pub fn wide_millis(self) -> i128 {
        self.rounded_to_millis().nanos / 1_000_000
    }

    /// Whole units, rounded up.
    pub fn units(self) -> i64 {
        self.in_steps_of(NANOS)
    }

    /// Thousandths, rounded up. It saturates rather than wraps.
    pub fn millis(self) -> i64 {
        self.in_steps_of(1_000_000)
    }

    /// The amount rounded up to a thousandth, which is all that a list of resources keeps.
    pub fn rounded_to_millis(self) -> Self {
        Self { nanos: self.nanos.signum() * (self.nanos.abs() + 999_999) / 1_000_000 * 1_000_000, ..self }
    }

    pub fn is_negative(self) -> bool {
        self.nanos < 0
    }

    fn in_steps_of(self, step: i128) -> i64 {
        let magnitude = i64::try_from((self.nanos.abs() + step - 1) / step).unwrap_or(i64::MAX);
        if self.is_negative() { -magnitude } else { magnitude }
    }
}

impl PartialEq for Quantity {
    fn eq(&self, other: &Self) -> bool {
        self.nanos == other.nanos
    }
}

impl PartialOrd for Quantity {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        self.nanos.partial_cmp(&other.nanos)
    }
}

impl FromStr for Quantity {
    type Err = InvalidQuantity;

    fn from_str(text: &str) -> Result<Self, InvalidQuantity> {
        let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
        let number_length = unsigned.find(|each: char| !each.is_ascii_digit() && each != '.').unwrap_or(unsigned.len());
        let (number, suffix) = unsigned.split_at(number_length);
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        if text.len() > MAX_LENGTH || fraction.contains('.') || whole.len() + fraction.len() == 0 {
            return Err(InvalidQuantity);
        }
        let (notation, power_of_ten, power_of_1024) = parse_suffix(suffix)?;
        let mut digits: Vec<u8> = whole.bytes().chain(fraction.bytes()).map(|digit| digit - b'0').collect();
        for _ in 0..power_of_1024 {
            multiply(&mut digits, 1024);
        }
        let magnitude = scaled(&digits, power_of_ten + 9 - fraction.len() as i64);
        Ok(Self { nanos: if text.starts_with('-') { -magnitude } else { magnitude }, notation })
    }
}

fn parse_suffix(suffix: &str) -> Result<(Notation, i64, usize), InvalidQuantity> {
    if let Some(index) = DECIMAL_SUFFIXES.iter().position(|each| *each == suffix) {
        Ok((Notation::Decimal, index as i64 * 3 - 9, 0))
    } else if let Some(index) = BINARY_SUFFIXES.iter().position(|each| *each == suffix) {
        Ok((Notation::Binary, 0, index))
    } else {
        let exponent = suffix.strip_prefix(['e', 'E']).and_then(|exponent| exponent.parse::<i32>().ok());
        Ok((Notation::Exponent, exponent.ok_or(InvalidQuantity)?.into(), 0))
    }
}

/// Long multiplication, which stays exact however many digits were written.
fn multiply(digits: &mut Vec<u8>, factor: u32) {
    let mut carry = 0;
    for digit in digits.iter_mut().rev() {
        carry += u32::from(*digit) * factor;
        *digit = (carry % 10) as u8;
        carry /= 10;
    }
    while carry > 0 {
        digits.insert(0, (carry % 10) as u8);
        carry /= 10;
    }
}

/// `digits × 10^exponent`, rounded up and capped.
fn scaled(digits: &[u8], exponent: i64) -> i128 {
    let dropped = usize::try_from(-exponent).unwrap_or(0).min(digits.len());
    let (kept, dropped) = digits.split_at(digits.len() - dropped);
    let zeros = std::iter::repeat_n(&0, exponent.clamp(0, 40) as usize);
    let whole = kept.iter().chain(zeros).fold(0, |sum, digit| MAX_NANOS.min(sum * 10 + i128::from(*digit)));
    MAX_NANOS.min(whole + i128::from(dropped.iter().any(|digit| *digit != 0)))
}

impl fmt::Display for Quantity {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.nanos == 0 {
            return out.write_str("0");
        }
        if self.notation == Notation::Binary && self.nanos % NANOS == 0 && self.nanos.abs() >= 1024 * NANOS {
            let (number, power) = factor_out(self.nanos / NANOS, 1024, BINARY_SUFFIXES.len() - 1);
            return write!(out, "{number}{}", BINARY_SUFFIXES[power]);
        }
        match factor_out(self.nanos, 1000, DECIMAL_SUFFIXES.len() - 1) {
            (number, power) if self.notation == Notation::Exponent && power != 3 => {
                write!(out, "{number}e{}", power as i64 * 3 - 9)
            }
            (number, power) => write!(out, "{number}{}", DECIMAL_SUFFIXES[power]),
        }
    }
}

fn factor_out(mut number: i128, base: i128, max_power: usize) -> (i128, usize) {
    let mut power = 0;
    while power < max_power && number % base == 0 {
        (number, power) = (number / base, power + 1);
    }
    (number, power)
}

impl Serialize for Quantity {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Quantity {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(D::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn quantity(text: &str) -> Quantity {
        text.parse().unwrap()
    }

    #[test]
    fn quantities_print_in_canonical_form() {
        let cases = [
            ("0.5", "500m"),
            ("1000m", "1"),
            ("1.5Gi", "1536Mi"),
            ("1024Mi", "1Gi"),
            ("0.1Ki", "102400m"),
            ("1000", "1k"),
            ("12e6", "12e6"),
            ("1.5e3", "1500"),
            ("1Ei", "1Ei"),
            ("-.5", "-500m"),
            ("+5.", "5"),
            ("0Gi", "0"),
            ("0.0000000001", "1n"),
            ("100Ei", "9223372036854775807"),
        ];
        for (written, canonical) in cases {
            assert_eq!(quantity(written).to_string(), canonical, "{written}");
        }
    }

    #[test]
    fn other_text_is_refused() {
        for text in ["", ".", "Mi", "1 Mi", "1MB", "1K", "1.2.3", "--1", "1e", "1e1.5", "0x10"] {
            assert_eq!(text.parse::<Quantity>(), Err(InvalidQuantity), "{text}");
        }
    }

    #[test]
    fn huge_amounts_saturate_and_tiny_ones_round_up() {
        assert_eq!((quantity("1e2000000000").units(), quantity("8Ei").millis()), (i64::MAX, i64::MAX));
        assert_eq!((quantity("1e-2000000000").millis(), quantity("1100m").units()), (1, 2));
        assert_eq!(quantity("100u").rounded_to_millis().to_string(), "1m");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn printing_keeps_the_amount(text in r"[-+]?[0-9]{1,25}(\.[0-9]{0,15})?(n|u|m|k|M|G|E|Ki|Gi|Ei|e-?[0-9]{1,2})?") {
            prop_assert_eq!(quantity(&quantity(&text).to_string()), quantity(&text));
        }
    }
}
