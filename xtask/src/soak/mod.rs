//! `cargo xtask soak`: whether a healthy cluster on saturated CPUs and a lossy network keeps its containers running.

mod alarms;
mod load;
mod watch;

use std::time::Duration;

use anyhow::{Result, ensure};
use xtask::rig::{MACHINES, NODES, Replicated};

use self::alarms::Alarms;
use self::load::{Burners, CpuTimes};
use self::watch::Watch;
use crate::bench::{self, Bench};

const PODS: usize = 12;

#[derive(clap::Args)]
pub struct Args {
    /// How long the load and the loss last.
    #[arg(long, value_name = "N", default_value_t = 10, value_parser = clap::value_parser!(u16).range(1..))]
    minutes: u16,
    /// The share of packets lost in each direction, on every link of every node.
    #[arg(long, value_name = "PERCENT", default_value_t = 5, value_parser = clap::value_parser!(u8).range(0..100))]
    loss: u8,
    #[command(flatten)]
    bench: bench::Flags,
}

pub fn run(args: &Args) -> Result<()> {
    let bench = Bench::start(&args.bench)?;
    let cluster = &bench.cluster;
    let pods = cluster.run_web(PODS).inspect_err(|_| cluster.project.show_logs())?;
    let originals = cluster.containers()?;
    ensure!(originals.len() == 2 * PODS, "expected a sandbox and a container for each pod, and found {originals:?}");
    let mut watches = [Watch::start(cluster, "nodes", NODES.len())?, Watch::start(cluster, "pods", PODS)?];

    strain(&bench, args, &mut watches)?;
    // Harm may also come as things return to normal, when the spares go.
    let settled = cluster.wait_for_ready("nodes", NODES.len()).and_then(|_| cluster.wait_for_ready("pods", PODS));
    let running = cluster.containers()?;
    let stopped: Vec<_> = originals.difference(&running).collect();
    println!("Original containers and sandboxes stopped or restarted: {} of {}", stopped.len(), originals.len());

    let [node_history, pod_history] = watches.map(Watch::finish);
    let alarms = Alarms::count(&node_history?, &pods, &pod_history?);
    println!("{alarms}");
    ensure!(stopped.is_empty(), "healthy containers were stopped (node, ID, process): {stopped:#?}");
    ensure!(alarms.harmed_pods == 0, "healthy pods were deleted or restarted");
    settled.map(drop)
}

fn strain(bench: &Bench, args: &Args, watches: &mut [Watch]) -> Result<()> {
    let (cluster, hosts) = (&bench.cluster, [NODES, MACHINES].concat());
    for host in &hosts {
        let peers = if NODES.contains(host) { &hosts[..] } else { &NODES };
        let peers: Vec<_> = peers.iter().copied().filter(|peer| peer != host).collect();
        cluster.lose_packets(host, args.loss, &peers)?;
    }
    let (burners, before) = (Burners::start()?, CpuTimes::now()?);
    for minute in 1..=args.minutes {
        eprintln!("Minute {minute} of {}.", args.minutes);
        for _ in 0..60 {
            bench.sleep(Duration::from_secs(1))?;
            watches.iter_mut().try_for_each(Watch::keep_alive)?;
        }
    }
    let busy = CpuTimes::now()?.busy_percent_since(&before);
    println!("{} min with {} burners: the CPUs were {busy:.1}% busy", args.minutes, burners.count);
    drop(burners);
    report_loss(cluster, &hosts, args.loss)?;
    hosts.iter().try_for_each(|host| cluster.heal(host))
}

fn report_loss(cluster: &Replicated, hosts: &[&str], percent: u8) -> Result<()> {
    let mut all_dropped = 0;
    for host in hosts {
        let packets = cluster.packets(host)?;
        let share = 100.0 * packets.dropped as f64 / packets.seen.max(1) as f64;
        println!("Packets to {host}: {} of {} dropped ({share:.1}%)", packets.dropped, packets.seen);
        all_dropped += packets.dropped;
    }
    ensure!(all_dropped > 0 || percent == 0, "no packet was dropped, so this run shows nothing");
    Ok(())
}
