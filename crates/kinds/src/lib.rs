//! The kind registry: names, scope, defaults, validation and columns.
