//! One machine's facts and pods.
