//! The harness is `muster-testkit`. Only the binary's path has to come from this package.

pub const MUSTER: &str = env!("CARGO_BIN_EXE_muster");

pub fn cluster() -> muster_testkit::Setup {
    muster_testkit::Setup::new(MUSTER)
}
