//! Development tasks, run as `cargo xtask TASK`.

mod images;
mod schema;

use clap::Parser;

#[derive(Parser)]
#[command(about, bin_name = "cargo xtask")]
enum Task {
    /// Builds the images of docker-compose.yml from programs on this machine, with no registry.
    Images(images::Args),
    /// Regenerates the table of Kubernetes' fields in crates/schema.
    Schema(schema::Args),
}

fn main() -> anyhow::Result<()> {
    match Task::parse() {
        Task::Images(args) => images::run(&args),
        Task::Schema(args) => schema::run(&args),
    }
}
