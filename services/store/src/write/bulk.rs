//! How much JSON text becomes once parsed. Three bytes, `{},`, can turn into a container of several KiB, so a limit on
//! bytes alone would let one request take gigabytes, and the store's one thread for seconds.

use muster_objects::{ApiError, Reason};

/// Some thousand times an ordinary pod's.
const MAX_OBJECTS: usize = 20_000;
const MAX_VALUES: usize = 100_000;

#[derive(Default)]
pub struct Bulk {
    objects: usize,
    values: usize,
}

impl Bulk {
    /// Counts this text too, without parsing it, and fails once the total is too much.
    pub fn add(&mut self, json: &[u8]) -> Result<(), ApiError> {
        let (mut bytes, mut in_string) = (json.iter(), false);
        while let Some(byte) = bytes.next() {
            match byte {
                b'"' => in_string = !in_string,
                b'\\' => drop(bytes.next()),
                b'{' if !in_string => self.objects += 1,
                b',' | b'[' if !in_string => self.values += 1,
                _ => {}
            }
        }
        if self.objects <= MAX_OBJECTS && self.values <= MAX_VALUES {
            return Ok(());
        }
        let message = format!("the JSON has more than {MAX_OBJECTS} objects or {MAX_VALUES} values");
        Err(ApiError::new(Reason::RequestEntityTooLarge, message))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn structure_counts_and_the_content_of_strings_does_not() {
        let fits = |json: String| Bulk::default().add(json.as_bytes()).is_ok();
        assert!(fits(format!(r#"["\\", "\"{}"]"#, "{},".repeat(MAX_VALUES))));
        assert!(!fits(format!(r#"["\\", {}1]"#, "{},".repeat(MAX_OBJECTS + 1))));
        assert!(!fits(format!("[{}1]", "1,".repeat(MAX_VALUES))));
    }
}
