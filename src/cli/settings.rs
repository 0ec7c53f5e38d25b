//! Flags from the environment and from a file. They become words of the command line, so that one parser checks them all.
//!
//! The command line comes first, then the environment, then the command's section of the file, then the file's top level.
//! A setting gives way to an earlier one of the same flag, or of a flag that it cannot be combined with.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use clap::parser::ValueSource;
use clap::{Arg, ArgAction, Command};
use serde_json::{Map, Value};

const PREFIX: &str = "MUSTER_";
const MAX_FILE_BYTES: u64 = 1 << 20;
/// Pairs of which one wins on a command line, and must not do so from further away.
const RIVALS: [[&str; 2]; 2] = [["kubeconfig", "data-dir"], ["all-namespaces", "namespace"]];
/// Also read for `--log-level`.
const SHORT_LOG_VARIABLE: &str = "MUSTER_LOG";

struct Setting<'a> {
    flag: &'a Arg,
    values: Vec<OsString>,
    /// For messages.
    source: String,
}

/// Adds the settings to `words`, and gives each flag that it added with its source.
pub fn add(
    root: &Command,
    words: &mut Vec<OsString>,
    variables: impl Iterator<Item = (String, OsString)>,
) -> Result<Vec<(String, String)>> {
    let variables =
        BTreeMap::from_iter(variables.filter(|(name, value)| name.starts_with(PREFIX) && !value.is_empty()));
    if variables.is_empty() && !words.iter().any(|word| word.as_encoded_bytes().starts_with(b"--config")) {
        return Ok(Vec::new());
    }
    let mut root = root.clone().ignore_errors(true);
    root.build();
    let Ok(matches) = root.try_get_matches_from_mut(words.iter()) else { return Ok(Vec::new()) };
    // A supervisor gives its children all their flags, and a pod's variables are not meant for Muster.
    let own = matches.subcommand().filter(|_| !matches.contains_id("supervisor"));
    let own = own.and_then(|(name, given)| Some((root.find_subcommand(name).filter(|it| !it.is_hide_set())?, given)));
    let Some((command, given)) = own else { return Ok(Vec::new()) };

    let from_environment = flags(command).filter_map(|(long, flag)| {
        let name = format!("{PREFIX}{}", long.to_uppercase().replace('-', "_"));
        let name = if long == "log-level" && !variables.contains_key(&name) { SHORT_LOG_VARIABLE.into() } else { name };
        Some(Setting { flag, values: vec![variables.get(&name)?.clone()], source: format!("${name}") })
    });
    let mut layers = vec![Vec::from_iter(from_environment)];
    if let Some(file) = given.get_one::<OsString>("config").filter(|file| !file.is_empty()).map(Path::new) {
        layers.extend(from_file(&root, command, file).with_context(|| format!("cannot use {}", file.display()))?);
    }
    let is_given =
        |flag: &&Arg| given.value_source(flag.get_id().as_str()).is_some_and(|it| it != ValueSource::DefaultValue);
    let (mut settled, mut added, mut extra) =
        (Vec::from_iter(command.get_arguments().filter(is_given)), Vec::new(), Vec::new());
    for mut layer in layers {
        layer.retain(|setting| !settled.iter().any(|earlier| clash(command, earlier, setting.flag)));
        for setting in layer {
            let spelled = setting.words()?;
            settled.push(setting.flag);
            extra.extend(spelled);
            added.push((setting.name(), setting.source));
        }
    }
    let place = after_subcommand(&root, words);
    words.splice(place..place, extra);
    Ok(added)
}

fn flags(command: &Command) -> impl Iterator<Item = (&str, &Arg)> {
    let named = command.get_arguments().filter_map(|flag| Some((flag.get_long()?, flag)));
    named.filter(|(long, _)| !["help", "config"].contains(long))
}

fn clash(command: &Command, one: &Arg, other: &Arg) -> bool {
    let excludes = |one: &Arg, other: &Arg| command.get_arg_conflicts_with(one).contains(&other);
    let is_pair =
        |pair: &[&str; 2]| [one, other].iter().all(|flag| pair.contains(&flag.get_long().unwrap_or_default()));
    one == other || excludes(one, other) || excludes(other, one) || RIVALS.iter().any(is_pair)
}

/// Only flags, and their values, can come before it.
fn after_subcommand(root: &Command, words: &[OsString]) -> usize {
    let takes_value = |word: &str| {
        root.get_arguments().any(|flag| flag.get_long() == word.strip_prefix("--") && flag.get_action().takes_values())
    };
    let mut place = 1;
    while let Some(flag) = words.get(place).map(|word| word.to_string_lossy()).filter(|word| word.starts_with("--")) {
        place += if takes_value(&flag) { 2 } else { 1 };
    }
    words.len().min(place + 1)
}

/// The command's own section, and then the top level. All of the file is checked, so that a slip shows at once.
fn from_file<'a>(root: &Command, command: &'a Command, file: &Path) -> Result<[Vec<Setting<'a>>; 2]> {
    let mut text = String::new();
    std::fs::File::open(file)?.take(MAX_FILE_BYTES + 1).read_to_string(&mut text)?;
    ensure!(text.len() as u64 <= MAX_FILE_BYTES, "it is larger than {MAX_FILE_BYTES} bytes");
    // `no` is a name like any other.
    let options = serde_saphyr::options! { strict_booleans: true };
    let top: Option<Map<String, Value>> =
        serde_saphyr::from_str_with_options(&text, options).context("it is not a YAML map")?;
    let find = |command: &'a Command, key: &str| flags(command).find(|(long, _)| *long == key.replace('_', "-"));
    let has = |command: &Command, key: &str| flags(command).any(|(long, _)| long == key.replace('_', "-"));
    let setting = |key: &str, value: &Value, place: &str| -> Result<Option<Setting<'a>>> {
        let values =
            value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice).iter().map(|value| match value {
                Value::String(text) => Ok(text.into()),
                Value::Number(number) if number.is_f64() => {
                    bail!("{place} would not be read as it is written: put it in quotes")
                }
                Value::Bool(_) | Value::Number(_) => Ok(value.to_string().into()),
                _ => bail!("{place} takes a text, a number, true, false, or a list of those"),
            });
        let (values, source) = (values.collect::<Result<_>>()?, format!("{place} in {}", file.display()));
        Ok(find(command, key).map(|(_, flag)| Setting { flag, values, source }))
    };
    let [mut own, mut shared] = [Vec::new(), Vec::new()];
    for (key, value) in top.iter().flatten().filter(|(_, value)| !value.is_null()) {
        let Some(section) = value.as_object() else {
            ensure!(root.get_subcommands().any(|each| has(each, key)), "no command has a flag --{key}");
            shared.extend(setting(key, value, key)?);
            continue;
        };
        let named = root.find_subcommand(key).with_context(|| format!("there is no command {key}"))?;
        for (flag, value) in section.iter().filter(|(_, value)| !value.is_null()) {
            ensure!(has(named, flag), "`muster {key}` has no flag --{flag}");
            own.extend(setting(flag, value, &format!("{key}.{flag}"))?.filter(|_| key == command.get_name()));
        }
    }
    Ok([own, shared])
}

impl Setting<'_> {
    fn name(&self) -> String {
        format!("--{}", self.flag.get_long().unwrap_or_default())
    }

    fn words(&self) -> Result<Vec<OsString>> {
        let (name, mut words) = (self.name(), Vec::new());
        // Such as --dry-run, which may also name a mode.
        let is_optional = self.flag.get_num_args().is_some_and(|count| count.min_values() == 0);
        let is_switch = !self.flag.get_action().takes_values();
        let takes_false = self.flag.get_possible_values().iter().any(|value| value.get_name() == "false");
        for value in &self.values {
            match &*value.to_string_lossy().to_lowercase() {
                "true" | "yes" | "1" if is_optional => words.push(name.clone().into()),
                "false" | "no" | "0" if takes_false => words.push(format!("{name}=false").into()),
                "false" | "no" | "0" if is_optional => {}
                _ if is_switch => bail!("{} must be true or false", self.source),
                _ => words.push([format!("{name}=").into(), value.clone()].into_iter().collect()),
            }
        }
        let is_repeatable = matches!(self.flag.get_action(), ArgAction::Append);
        ensure!(words.len() <= 1 || is_repeatable, "{} takes one value", self.source);
        Ok(words)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The line with its settings. `FILE` stands for a file with that text.
    fn settled(line: &str, variables: &[(&str, &str)], text: &str) -> Result<String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        let path = file.path().to_str().unwrap();
        let mut words = Vec::from_iter(format!("muster {line}").replace("FILE", path).split(' ').map(OsString::from));
        add(
            &super::super::command(),
            &mut words,
            variables.iter().map(|(name, value)| ((*name).into(), value.into())),
        )?;
        Ok(words[1..].join(" ".as_ref()).into_string().unwrap().replace(path, "FILE"))
    }

    #[test]
    fn the_nearer_source_wins() {
        let file = "nodes: 1\nport: 1\ndata_dir: top\nruntime: cri\ntimeout: 1s\nup: {nodes: 2, port: 2, data-dir: own}\nserver: {port: 9}";
        let line = settled(
            "--config FILE up --nodes 4",
            &[("MUSTER_NODES", "3"), ("MUSTER_PORT", "3"), ("MUSTER_RUNTIME", "")],
            file,
        );
        assert_eq!(line.unwrap(), "--config FILE up --port=3 --data-dir=own --runtime=cri --nodes 4");
    }

    #[test]
    fn a_setting_gives_way_to_a_flag_that_rules_it_out() {
        assert_eq!(settled("join --token-file f", &[("MUSTER_TOKEN", "t")], "").unwrap(), "join --token-file f");
        assert_eq!(settled("join --token t", &[("MUSTER_TOKEN_FILE", "f")], "").unwrap(), "join --token t");
        assert_eq!(
            settled("get pods --data-dir d", &[("MUSTER_KUBECONFIG", "k")], "").unwrap(),
            "get pods --data-dir d"
        );
    }

    #[test]
    fn switches_lists_and_required_flags_can_be_set() {
        let variables = [("MUSTER_WATCH", "1"), ("MUSTER_NO_HEADERS", "false")];
        assert_eq!(
            settled("get pods --config FILE", &variables, "no-headers: true").unwrap(),
            "get --watch pods --config FILE"
        );
        let line = settled("apply --config FILE", &[], "apply: {filename: [a, -b], dry-run: true}");
        assert_eq!(line.unwrap(), "apply --dry-run --filename=a --filename=-b --config FILE");
    }

    #[test]
    fn values_keep_their_meaning() {
        let variables =
            [("MUSTER_DRY_RUN", "false"), ("MUSTER_WAIT", "0"), ("MUSTER_LOG", "warn"), ("MUSTER_LOG_FORMAT", "")];
        let line = settled("delete rc a --config FILE", &variables, "delete: {namespace: no, force: null}").unwrap();
        assert_eq!(line, "delete --wait=false --log-level=warn --namespace=no rc a --config FILE");
        assert_eq!(settled("get pods -n a", &[("MUSTER_ALL_NAMESPACES", "1")], "").unwrap(), "get pods -n a");
    }

    #[test]
    fn children_and_pods_take_no_settings() {
        for line in ["--supervisor 1 store --etcd http://a:1", "hello"] {
            assert_eq!(settled(line, &[("MUSTER_LISTEN", "127.0.0.1:1")], "").unwrap(), line);
        }
    }

    #[test]
    fn a_slip_is_named() {
        let slips = [
            ("nodez: 1", "no command has a flag --nodez"),
            ("down: {nodes: 1}", "there is no command down"),
            ("get: {nodes: 1}", "`muster get` has no flag --nodes"),
            ("nodes: [1, 2]", "takes one value"),
            ("up: {nodes: {a: 1}}", "up.nodes takes a text"),
            ("up: {data-dir: 010}", "put it in quotes"),
            ("- a", "not a YAML map"),
        ];
        for (text, why) in slips {
            let error = format!("{:#}", settled("up --config FILE", &[], text).unwrap_err());
            assert!(error.contains(why), "{error}");
        }
        assert_eq!(settled("up --config FILE", &[], "# empty").unwrap(), "up --config FILE");
        let error = settled("get pods", &[("MUSTER_WATCH", "maybe")], "").unwrap_err();
        assert_eq!(error.to_string(), "$MUSTER_WATCH must be true or false");
    }
}
