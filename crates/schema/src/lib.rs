//! The fields of every Kubernetes type, and what follows from them.
