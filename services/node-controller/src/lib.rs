//! Probes the kubelets, records what they report, and evicts the pods of dead nodes.
