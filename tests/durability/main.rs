//! What keeps the objects safe: backups, a disk that fails, and stores that die under load.

#![cfg(test)]

mod backup;
mod disk;
mod history;
mod secrets;
#[path = "../support/mod.rs"]
mod support;
