//! Flags may be written with underscores, as in `--node_sync_period`.

use std::ffi::OsString;

use clap::Command;

/// Gives each such flag its own spelling. Values, and words that name no flag of the subcommand, stay as they are.
pub fn with_hyphens(root: &Command, words: impl IntoIterator<Item = OsString>) -> Vec<OsString> {
    let mut words: Vec<_> = words.into_iter().collect();
    let mut command = root;
    for word in words.iter_mut().skip(1).take_while(|word| *word != "--") {
        let bytes = word.as_encoded_bytes();
        let name_length = bytes.iter().position(|byte| *byte == b'=').unwrap_or(bytes.len());
        let Ok(name) = str::from_utf8(&bytes[..name_length]) else { continue };
        let Some(flag) = name.strip_prefix("--") else {
            if std::ptr::eq(command, root) {
                command = root.find_subcommand(name).unwrap_or(root);
            }
            continue;
        };
        let flag = flag.replace('_', "-");
        if name.contains('_') && (has_flag(command, &flag) || has_flag(root, &flag)) {
            *word = std::os::unix::ffi::OsStringExt::from_vec([b"--", flag.as_bytes(), &bytes[name_length..]].concat());
        }
    }
    words
}

fn has_flag(command: &Command, flag: &str) -> bool {
    command.get_arguments().any(|argument| {
        argument.get_long() == Some(flag) || argument.get_all_aliases().is_some_and(|aliases| aliases.contains(&flag))
    })
}

#[cfg(test)]
mod tests {
    use clap::Arg;

    use super::*;

    #[test]
    fn only_the_names_of_known_flags_change() {
        let up = Command::new("up").arg(Arg::new("dir").long("data-dir").alias("state-dir"));
        let root = Command::new("muster").arg(Arg::new("log").long("log-level")).subcommand(up);
        let respelled = |line: &str| with_hyphens(&root, line.split(' ').map(OsString::from)).join(" ".as_ref());
        assert_eq!(
            respelled("muster --log_level a_b up --data_dir=c_d=e --state_dir f_g --no_such -- --data_dir"),
            "muster --log-level a_b up --data-dir=c_d=e --state-dir f_g --no_such -- --data_dir"
        );
    }
}
