//! Lines for the person at the terminal. A closed output must not stop a cluster, so no write here can fail.

use std::io::{Write, stderr, stdout};
use std::path::Path;

pub fn say(line: &str) {
    let _ = writeln!(stdout(), "{line}");
}

pub fn warn(line: &str) {
    let _ = writeln!(stderr(), "warning: {line}");
}

/// A path as one word for a shell.
pub fn quoted(path: &Path) -> String {
    let path = path.to_string_lossy();
    let is_plain = path.chars().all(|each| each.is_ascii_alphanumeric() || "/._-".contains(each));
    if is_plain { path.into() } else { format!("'{}'", path.replace('\'', r"'\''")) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_suggested_path_stays_one_word() {
        assert_eq!(
            [".muster/a-1", "my $HOME's"].map(|path| quoted(Path::new(path))),
            [".muster/a-1", r"'my $HOME'\''s'"]
        );
    }
}
