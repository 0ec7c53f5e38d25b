//! What makes a process a Muster service: identity, mutual TLS, and the gRPC server and client stacks.
