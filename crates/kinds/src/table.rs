//! The columns of the tables that clients print, and the cells that several kinds share.

use jiff::Timestamp;
use serde::Serialize;
use serde_json::Value;

use crate::json::Read;

/// It serializes as an entry of a `Table`'s `columnDefinitions`.
#[derive(Debug, Serialize)]
pub struct Column {
    pub name: &'static str,
    pub r#type: &'static str,
    pub format: &'static str,
    pub description: &'static str,
    /// 0 for a column that is always shown, and 1 for one that needs `-o wide`.
    pub priority: i32,
}

impl Column {
    pub(crate) const NAME: Self = Self { format: "name", ..Self::text("Name", "The object's name.") };
    pub(crate) const AGE: Self = Self::text("Age", "The time since the object was created.");

    pub(crate) const fn text(name: &'static str, description: &'static str) -> Self {
        Self { name, r#type: "string", format: "", description, priority: 0 }
    }

    pub(crate) const fn integer(name: &'static str, description: &'static str) -> Self {
        Self { r#type: "integer", ..Self::text(name, description) }
    }

    pub(crate) const fn wide(self) -> Self {
        Self { priority: 1, ..self }
    }
}

pub const NONE: &str = "<none>";
pub const UNKNOWN: &str = "<unknown>";

pub fn name(object: &Value) -> Value {
    object["metadata"]["name"].text().into()
}

pub fn age(object: &Value, now: Timestamp) -> Value {
    since(object["metadata"]["creationTimestamp"].time(), now).into()
}

pub fn text_or(text: &str, otherwise: &str) -> Value {
    if text.is_empty() { otherwise } else { text }.into()
}

/// The start of a list of `count` entries, such as `a,b,c + 2 more...`.
pub fn first_few(entries: impl Iterator<Item = String>, count: usize) -> String {
    const SHOWN: usize = 3;
    let shown = Vec::from_iter(entries.take(SHOWN)).join(",");
    if count > SHOWN { format!("{shown} + {} more...", count - SHOWN) } else { shown }
}

pub fn since(time: Option<Timestamp>, now: Timestamp) -> String {
    time.map_or_else(|| UNKNOWN.into(), |time| duration(now.duration_since(time).as_secs()))
}

/// Two or three significant figures, such as `95s`, `4m10s` and `3d2h`, as kubectl's users expect them.
fn duration(seconds: i64) -> String {
    const SECOND: (i64, char) = (1, 's');
    const MINUTE: (i64, char) = (60, 'm');
    const HOUR: (i64, char) = (60 * MINUTE.0, 'h');
    const DAY: (i64, char) = (24 * HOUR.0, 'd');
    const YEAR: (i64, char) = (365 * DAY.0, 'y');
    let whole = |(size, unit): (i64, char)| format!("{}{unit}", seconds.max(0) / size);
    let with_rest = |large: (i64, char), (size, unit): (i64, char)| match seconds % large.0 / size {
        0 => whole(large),
        rest => format!("{}{rest}{unit}", whole(large)),
    };
    match seconds {
        // One second in the future is only the difference between two clocks.
        ..-1 => "<invalid>".into(),
        _ if seconds < 2 * MINUTE.0 => whole(SECOND),
        _ if seconds < 10 * MINUTE.0 => with_rest(MINUTE, SECOND),
        _ if seconds < 3 * HOUR.0 => whole(MINUTE),
        _ if seconds < 8 * HOUR.0 => with_rest(HOUR, MINUTE),
        _ if seconds < 2 * DAY.0 => whole(HOUR),
        _ if seconds < 8 * DAY.0 => with_rest(DAY, HOUR),
        _ if seconds < 2 * YEAR.0 => whole(DAY),
        _ if seconds < 8 * YEAR.0 => with_rest(YEAR, DAY),
        _ => whole(YEAR),
    }
}

#[cfg(test)]
mod tests {
    use super::duration;

    #[test]
    fn ages_lose_detail_as_they_grow() {
        let (hour, day) = (3600, 86400);
        for (seconds, shown) in [
            (-2, "<invalid>"),
            (-1, "0s"),
            (119, "119s"),
            (120, "2m"),
            (599, "9m59s"),
            (601, "10m"),
            (3 * hour - 1, "179m"),
            (3 * hour + 60, "3h1m"),
            (47 * hour + 60, "47h"),
            (2 * day + hour, "2d1h"),
            (729 * day, "729d"),
            (731 * day, "2y1d"),
            (3000 * day, "8y"),
        ] {
            assert_eq!(duration(seconds), shown);
        }
    }
}
