//! Development tasks, run as `cargo xtask TASK`.

mod schema;

use clap::Parser;

#[derive(Parser)]
#[command(about, bin_name = "cargo xtask")]
enum Task {
    /// Regenerates the table of Kubernetes' fields in crates/schema.
    Schema(schema::Args),
}

fn main() -> anyhow::Result<()> {
    match Task::parse() {
        Task::Schema(args) => schema::run(&args),
    }
}
