//! Garbage collection, namespace deletion and event expiry.
