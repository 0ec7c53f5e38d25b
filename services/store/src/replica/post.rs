//! The record that names the writer. It is stored with each takeover, and is otherwise touched only by a challenge.

use serde::{Deserialize, Serialize};

use crate::backend::{Backend, Entry, Head};
use crate::journal::Failure;
use crate::journal::layout::{self, WRITER};

#[derive(Clone, Deserialize, Serialize)]
pub struct Post {
    pub address: String,
    /// Tells two processes with one address apart.
    pub process: u64,
    /// Set by a replica that cannot reach the writer, and cleared by the writer to show that it lives.
    pub challenged: bool,
}

impl Post {
    /// One that cannot be parsed names nobody, and the next takeover replaces it.
    pub async fn read(backend: &mut impl Backend) -> Result<Option<Self>, Failure> {
        Ok(layout::get(backend, WRITER).await?.and_then(|json| serde_json::from_slice(&json).ok()))
    }

    pub fn entry(&self) -> Entry {
        Entry { key: WRITER.into(), value: serde_json::to_vec(self).ok().map(Into::into) }
    }

    /// Leaves the head as it is, so the writer's commits are not disturbed. Gives `false` if the head has moved.
    pub async fn mark(self, backend: &mut impl Backend, head: Head, challenged: bool) -> anyhow::Result<bool> {
        backend.commit(Some(head), head, vec![Self { challenged, ..self }.entry()]).await
    }
}
