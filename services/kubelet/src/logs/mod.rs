//! Container logs on disk, in the CRI format: one record a line, as `TIME STREAM TAG TEXT`. The tag is `F` where the
//! container ended its line, and `P` where the line goes on in the next record.
//!
//! A full log is renamed to `NAME.1`, after that has been renamed to `NAME.2`, and so on.

mod changes;
mod reader;
mod rotation;
mod writer;

pub use self::changes::Changes;
pub use self::reader::{Reader, Selection};
pub use self::rotation::{Rotation, remove, rotated};
pub use self::writer::Writer;

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::testing::folder_with;

    const OLDER: &str = "2026-01-01T00:00:01Z stdout F one\n2026-01-01T00:00:02Z stderr P tw\n";
    const NEWER: &str = "2026-01-01T00:00:03Z stderr F o\ngarbage\n2026-01-01T01:00:04.5+01:00 stdout F\n2026-01-01T00:00:05Z stdout F unfini";

    fn drain(reader: &mut Reader) -> String {
        String::from_utf8(std::iter::from_fn(|| reader.next_piece().unwrap()).flatten().collect()).unwrap()
    }

    fn read(selection: Selection) -> String {
        let folder = folder_with(&[("0.log.1", OLDER), ("0.log", NEWER)]);
        drain(&mut Reader::open(&folder.path().join("0.log"), selection).unwrap())
    }

    #[test]
    fn each_option_selects_its_part_across_a_rotation() {
        let all = Selection::default();
        assert_eq!(read(all.clone()), "one\ntwo\n\n");
        assert_eq!(read(Selection { tail_lines: Some(2), ..all.clone() }), "two\n\n");
        assert_eq!(read(Selection { tail_lines: Some(0), ..all.clone() }), "");
        assert_eq!(read(Selection { since: "2026-01-01T00:00:02Z".parse().ok(), ..all.clone() }), "two\n\n");
        assert_eq!(read(Selection { limit_bytes: Some(5), ..all.clone() }), "one\nt");
        let stamped = "2026-01-01T00:00:02.000000000Z two\n2026-01-01T00:00:04.500000000Z \n";
        assert_eq!(read(Selection { timestamps: true, tail_lines: Some(2), ..all }), stamped);
    }

    #[test]
    fn a_slow_follower_and_a_long_tail_cross_several_rotations() {
        let folder = folder_with(&[]);
        let file = folder.path().join("0.log");
        let mut writer = Writer::create(&file, Rotation { max_bytes: 1, max_files: 4 }).unwrap();
        let mut follower = Reader::open(&file, Selection::default()).unwrap();
        for piece in ["a\n", "b\n", "c\nd", "d\n", "e\n"] {
            writer.write("stdout", piece.as_bytes()).unwrap();
        }
        assert_eq!(drain(&mut follower), "a\nb\nc\ndd\ne\n");
        let tail = |lines| {
            drain(&mut Reader::open(&file, Selection { tail_lines: Some(lines), ..Selection::default() }).unwrap())
        };
        assert_eq!([1, 2, 9].map(tail), ["e\n", "dd\ne\n", "b\nc\ndd\ne\n"]);
        remove(&file).unwrap();
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
    }

    #[test]
    fn a_follower_misses_nothing_while_the_log_stays_bounded() {
        let folder = folder_with(&[]);
        let file = folder.path().join("0.log");
        let mut writer = Writer::create(&file, Rotation { max_bytes: 200, max_files: 2 }).unwrap();
        let mut reader = Reader::open(&file, Selection::default()).unwrap();
        for number in 0..50 {
            let line = format!("line {number}\nand a half");
            writer.write("stdout", line.as_bytes()).unwrap();
            assert_eq!(drain(&mut reader), line);
        }
        assert!([rotated(&file), file].iter().all(|file| fs::metadata(file).unwrap().len() < 400));
    }
}
