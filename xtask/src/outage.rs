//! `cargo xtask outage`: the longest gap in writes while each control-plane machine in turn is silently lost.

use std::time::Duration;

use anyhow::{Result, ensure};
use xtask::rig::{MACHINES, Replicated, docker, lose_machine, wait_for};

use crate::bench::{self, Bench};

const PROMISED: Duration = Duration::from_secs(5);
/// Long enough for a second, later gap to show.
const STEADY: Duration = Duration::from_secs(15);
/// For a machine's peers to connect to it again.
const RECOVERY: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    bench: bench::Flags,
}

pub fn run(args: &Args) -> Result<()> {
    let bench = Bench::start(&args.bench)?;
    let cluster = &bench.cluster;
    cluster.run_web(6).inspect_err(|_| cluster.project.show_logs())?;
    let (originals, mut longest) = (cluster.containers()?, Duration::ZERO);
    let mut left = MACHINES.to_vec();
    while !left.is_empty() {
        bench.sleep(RECOVERY)?;
        // The worst case, as often as it can be had.
        let writer = cluster.writer()?;
        let machine = left.remove(left.iter().position(|machine| *machine == writer).unwrap_or_default());
        let roles = [("the writer", machine == writer), ("etcd's leader", leads_etcd(cluster, machine)?)];
        let roles: String = roles.iter().filter(|(_, held)| *held).map(|(role, _)| format!(", {role}")).collect();

        let outage = lose_machine(cluster, machine, STEADY).inspect_err(|_| cluster.project.show_logs())?;
        println!("Without {machine}{roles}: {outage}");
        longest = longest.max(outage.longest_gap);
        cluster.heal(machine)?;
        wait_for("its etcd member to catch up", || etcdctl(cluster, machine, "health"))?;
    }
    println!("Longest gap in acknowledged writes: {:.2} s", longest.as_secs_f64());
    ensure!(cluster.containers()?.is_superset(&originals), "a pod's container was stopped");
    ensure!(longest < PROMISED, "writes stopped for {PROMISED:?} or more");
    Ok(())
}

fn leads_etcd(cluster: &Replicated, machine: &str) -> Result<bool> {
    // The fifth column is "is leader".
    Ok(etcdctl(cluster, machine, "status")?.split(", ").nth(4) == Some("true"))
}

fn etcdctl(cluster: &Replicated, machine: &str, question: &str) -> Result<String> {
    let member = cluster.project.container(&Replicated::replica("etcd", machine));
    docker(&["exec", &member, "etcdctl", "endpoint", question])
}
