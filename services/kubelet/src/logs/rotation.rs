//! How large a container's log may grow, and the names of its older parts. Its calls block.

use std::path::{Path, PathBuf};
use std::{fs, io};

use muster_objects::Quantity;
use serde::{Deserialize, Serialize};

use crate::support::if_present;

/// A reader holds them all open.
pub const MOST_FILES: u32 = 32;

#[derive(Clone, Copy, Debug, Serialize, Deserialize, clap::Args)]
pub struct Rotation {
    /// Size at which a container's log file is rotated
    #[arg(long = "container-log-max-size", value_name = "QUANTITY", default_value = "10Mi", value_parser = size)]
    pub max_bytes: u64,
    /// How many log files each run of a container keeps
    #[arg(long = "container-log-max-files", value_name = "N", default_value_t = Self::default().max_files)]
    #[arg(value_parser = clap::value_parser!(u32).range(2..=i64::from(MOST_FILES)))]
    pub max_files: u32,
}

/// Kubernetes' defaults.
impl Default for Rotation {
    fn default() -> Self {
        Self { max_bytes: 10 << 20, max_files: 5 }
    }
}

fn size(text: &str) -> Result<u64, String> {
    let bytes = text.parse::<Quantity>().map_err(|error| error.to_string())?.units();
    u64::try_from(bytes).ok().filter(|bytes| *bytes >= 1024).ok_or_else(|| "must be at least 1Ki".into())
}

/// The part that is this many rotations old.
pub fn part(file: &Path, age: u32) -> PathBuf {
    if age == 0 { file.into() } else { file.with_added_extension(age.to_string()) }
}

pub fn rotated(file: &Path) -> PathBuf {
    part(file, 1)
}

pub fn remove(file: &Path) -> io::Result<()> {
    (0..MOST_FILES).try_for_each(|age| if_present(fs::remove_file(part(file, age))).map(drop))
}

impl Rotation {
    /// Frees the log's name. At any moment at most one name among its parts is missing.
    pub fn shift(self, file: &Path) -> io::Result<()> {
        (1..self.max_files)
            .rev()
            .try_for_each(|age| if_present(fs::rename(part(file, age - 1), part(file, age))).map(drop))
    }
}
