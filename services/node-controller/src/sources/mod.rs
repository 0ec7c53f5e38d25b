//! Nodes that come from `--machines` or from a provider.

mod flags;

pub use self::flags::SourceFlags;
