//! Places pods on nodes, and says why one fits nowhere.
