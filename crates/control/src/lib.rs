//! The controller library: store client, list-and-watch, work queue, back-off, leadership and events.
