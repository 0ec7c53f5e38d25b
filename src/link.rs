//! The binary's build script.

fn main() {
    println!("cargo::rerun-if-changed=src/link.rs");
    // Each process would otherwise keep a relocated copy of the binary's tables, 1 MiB in all. At a fixed address they
    // share one, as Kubernetes' Go binaries do. The heap, the stacks and the libraries are still placed at random.
    if std::env::var("CARGO_CFG_TARGET_ENV").is_ok_and(|libc| libc == "gnu") {
        println!("cargo::rustc-link-arg-bins=-no-pie");
    }
}
