//! The command-line client: kubeconfigs, manifests, and the Kubernetes API over HTTPS.
