//! The only write path: authorization, validation, versions, durability and watches.
