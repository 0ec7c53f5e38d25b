//! The Kubernetes HTTP API, as a stateless translation onto the store.
