//! Development tasks, run as `cargo xtask TASK`.

mod images;
mod relay;
mod schema;

use clap::Parser;

#[derive(Parser)]
#[command(about, bin_name = "cargo xtask")]
enum Task {
    /// Builds the images of docker-compose.yml from programs on this machine, with no registry.
    Images(images::Args),
    /// Runs an old Jaeger behind an OTLP port, inside its image.
    #[command(hide = true)]
    Relay,
    /// Regenerates the table of Kubernetes' fields in crates/schema.
    Schema(schema::Args),
}

fn main() -> anyhow::Result<()> {
    match Task::parse() {
        Task::Images(args) => images::run(&args),
        Task::Relay => relay::run(),
        Task::Schema(args) => schema::run(&args),
    }
}
