//! The resources that a node can run out of, and how little of each is too little.

use std::collections::BTreeMap;
use std::str::FromStr;

use muster_objects::Quantity;
use muster_objects::resources::{EPHEMERAL_STORAGE, MEMORY};
use muster_proto::v1::NodeCondition;

const MILLION: u64 = 1_000_000;

/// The most urgent comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Signal {
    Memory,
    Pids,
    NodeBytes,
    NodeInodes,
    ImageBytes,
    ImageInodes,
}

const SIGNALS: [(&str, Signal); 6] = [
    ("memory.available", Signal::Memory),
    ("pid.available", Signal::Pids),
    ("nodefs.available", Signal::NodeBytes),
    ("nodefs.inodesFree", Signal::NodeInodes),
    ("imagefs.available", Signal::ImageBytes),
    ("imagefs.inodesFree", Signal::ImageInodes),
];

impl Signal {
    pub fn name(self) -> &'static str {
        SIGNALS.iter().find(|(_, each)| *each == self).map_or("", |(name, _)| name)
    }

    pub fn pressure(self) -> Pressure {
        match self {
            Self::Memory => Pressure::Memory,
            Self::Pids => Pressure::Pid,
            _ => Pressure::Disk,
        }
    }

    /// As messages and requests name it.
    pub fn resource(self) -> &'static str {
        match self {
            Self::Memory => MEMORY,
            Self::Pids => "pids",
            Self::NodeBytes | Self::ImageBytes => EPHEMERAL_STORAGE,
            Self::NodeInodes | Self::ImageInodes => "inodes",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Pressure {
    Memory,
    Disk,
    Pid,
}

impl Pressure {
    pub const ALL: [Self; 3] = [Self::Memory, Self::Disk, Self::Pid];

    /// The type of its condition.
    pub fn name(self) -> &'static str {
        match self {
            Self::Memory => "MemoryPressure",
            Self::Disk => "DiskPressure",
            Self::Pid => "PIDPressure",
        }
    }

    /// The reason of its event, and the message of its condition.
    pub fn words(self, holds: bool) -> (&'static str, &'static str) {
        match (self, holds) {
            (Self::Memory, true) => ("NodeHasInsufficientMemory", "kubelet has insufficient memory available"),
            (Self::Memory, false) => ("NodeHasSufficientMemory", "kubelet has sufficient memory available"),
            (Self::Disk, true) => ("NodeHasDiskPressure", "kubelet has disk pressure"),
            (Self::Disk, false) => ("NodeHasNoDiskPressure", "kubelet has no disk pressure"),
            (Self::Pid, true) => ("NodeHasInsufficientPID", "kubelet has insufficient PID available"),
            (Self::Pid, false) => ("NodeHasSufficientPID", "kubelet has sufficient PID available"),
        }
    }

    pub fn condition(self, holds: bool) -> NodeCondition {
        let (event, message) = self.words(holds);
        NodeCondition {
            r#type: self.name().into(),
            holds,
            reason: event.replace("Node", "Kubelet"),
            message: message.into(),
        }
    }
}

/// A quantity, a share of the capacity, or the lesser of both.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Amount {
    millionths: Option<u64>,
    at_most: u64,
}

impl Amount {
    pub fn of(self, capacity: u64) -> u64 {
        let share = |millionths| u128::from(capacity) * u128::from(millionths) / u128::from(MILLION);
        self.millionths.and_then(|millionths| share(millionths).try_into().ok()).unwrap_or(u64::MAX).min(self.at_most)
    }
}

impl FromStr for Amount {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if let Some(percent) = text.strip_suffix('%') {
            let percent = percent.parse::<f64>().ok().filter(|percent| (0.0..=100.0).contains(percent));
            let millionths = (percent.ok_or("must be between 0% and 100%")? * 10_000.0).round() as u64;
            // As in Kubernetes, 100% turns a threshold off.
            return Ok(Self { millionths: Some(millionths % MILLION), at_most: u64::MAX });
        }
        let quantity = text.parse::<Quantity>().map_err(|error| error.to_string())?;
        Ok(Self { millionths: None, at_most: quantity.units().try_into().map_err(|_| "must not be negative")? })
    }
}

pub type Thresholds = BTreeMap<Signal, Amount>;

/// Kubernetes' shares, but capped: a tenth of a large disk is room that nobody would call a shortage.
pub fn defaults() -> Thresholds {
    let lesser = |percent: u64, at_most| Amount { millionths: Some(percent * 10_000), at_most };
    Thresholds::from([
        (Signal::Memory, lesser(10, 100 << 20)),
        (Signal::Pids, lesser(5, 500)),
        (Signal::NodeBytes, lesser(10, 1 << 30)),
        (Signal::NodeInodes, lesser(5, 50_000)),
        (Signal::ImageBytes, lesser(10, 1 << 30)),
        (Signal::ImageInodes, lesser(5, 50_000)),
    ])
}

/// Reads a list such as `memory.available<1Gi,nodefs.available<5%`.
pub fn by_signal<T>(
    text: &str,
    sign: char,
    parse: impl Fn(&str) -> Result<T, String>,
) -> Result<BTreeMap<Signal, T>, String> {
    let mut values = BTreeMap::new();
    for pair in text.split(',').map(str::trim).filter(|pair| !pair.is_empty()) {
        let (name, value) = pair.split_once(sign).ok_or_else(|| format!("{pair:?} must be SIGNAL{sign}VALUE"))?;
        let known = SIGNALS.into_iter().find(|(known, _)| *known == name);
        let (_, signal) =
            known.ok_or_else(|| format!("{name:?} must be one of {}", SIGNALS.map(|(name, _)| name).join(", ")))?;
        if values.insert(signal, parse(value).map_err(|why| format!("{name} {why}"))?).is_some() {
            return Err(format!("{name} is given twice"));
        }
    }
    Ok(values)
}

pub fn parse(text: &str) -> Result<Thresholds, String> {
    by_signal(text, '<', str::parse)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_threshold_is_a_quantity_or_a_share() {
        let read = parse("memory.available<2Ki, nodefs.available<7.5%,pid.available<100%").unwrap();
        assert_eq!([Signal::Memory, Signal::NodeBytes, Signal::Pids].map(|it| read[&it].of(1000)), [2048, 75, 0]);
        assert!(parse("").unwrap().is_empty());
    }

    #[test]
    fn the_defaults_leave_a_large_and_nearly_full_disk_alone_and_fit_a_small_one() {
        assert_eq!([1 << 40, 1000].map(|size| defaults()[&Signal::NodeBytes].of(size)), [1 << 30, 100]);
    }

    #[test]
    fn a_bad_threshold_names_its_fault() {
        for (text, fault) in [
            ("memory.available>1", "SIGNAL<VALUE"),
            ("swap<1", "must be one of"),
            ("pid.available<-1", "negative"),
            ("pid.available<101%", "between"),
            ("pid.available<NaN%", "between"),
            ("pid.available<x", "quantity"),
            ("pid.available<1,pid.available<2", "twice"),
        ] {
            assert!(parse(text).unwrap_err().contains(fault), "{text}");
        }
    }
}
