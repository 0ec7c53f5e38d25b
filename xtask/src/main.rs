//! Development tasks, run as `cargo xtask TASK`.

mod bench;
mod images;
mod outage;
mod relay;
mod schema;
mod soak;

use clap::Parser;

#[derive(Parser)]
#[command(about, bin_name = "cargo xtask")]
enum Task {
    /// Makes a tarball and a Debian package.
    Dist(xtask::dist::Args),
    /// Builds the images of docker-compose.yml from programs on this machine, with no registry.
    Images(images::Args),
    /// Measures how long writes stop while each control-plane machine in turn is silently lost.
    Outage(outage::Args),
    /// Runs an old Jaeger behind an OTLP port, inside its image.
    #[command(hide = true)]
    Relay,
    /// Regenerates the table of Kubernetes' fields in crates/schema.
    Schema(schema::Args),
    /// Counts false alarms and stopped containers under saturated CPUs and packet loss.
    Soak(soak::Args),
}

fn main() -> anyhow::Result<()> {
    match Task::parse() {
        Task::Dist(args) => xtask::dist::run(&args),
        Task::Images(args) => images::run(&args),
        Task::Outage(args) => outage::run(&args),
        Task::Relay => relay::run(),
        Task::Schema(args) => schema::run(&args),
        Task::Soak(args) => soak::run(&args),
    }
}
