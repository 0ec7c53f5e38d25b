//! Runs many seeds on every core, or replays one.

use std::io::{Write, stdout};
use std::ops::Range;
use std::process::ExitCode;
use std::sync::{Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::{ArgGroup, Parser};
use muster_simulation::{Counts, Options, Plant, run};

/// A search ends after this many seeds have failed.
const MAX_FAILURES: usize = 20;

thread_local! {
    static SEED: std::cell::Cell<u64> = const { std::cell::Cell::new(0) };
}

/// Drives Muster's planners and store through seeded faults, on a virtual clock
#[derive(Parser)]
#[command(group = ArgGroup::new("work").required(true).multiple(true))]
struct Args {
    /// Replay one seed, and print its trace
    #[arg(long, value_name = "N", group = "work", conflicts_with_all = ["seeds", "time"])]
    seed: Option<u64>,
    /// Run the seeds from A up to B, without B. `A..` has no end [default: 0..]
    #[arg(long, value_name = "A..B", group = "work", value_parser = parse_seeds)]
    seeds: Option<Range<u64>>,
    /// Start no seed after this long
    #[arg(long = "for", value_name = "DURATION", group = "work", value_parser = humantime::parse_duration)]
    time: Option<Duration>,
    /// Break the simulation's wiring, to see a check fail
    #[arg(long, value_name = "FAULT")]
    plant: Option<Plant>,
}

fn parse_seeds(text: &str) -> Result<Range<u64>> {
    let (start, end) = text.split_once("..").context("expected a range, such as 0..1000")?;
    let seeds = start.parse()?..if end.is_empty() { u64::MAX } else { end.parse()? };
    ensure!(!seeds.is_empty(), "the range is empty");
    Ok(seeds)
}

fn main() -> Result<ExitCode> {
    let args = Args::parse();
    let passed = match args.seed {
        Some(seed) => replay(seed, args.plant)?,
        None => search(args.seeds.unwrap_or(0..u64::MAX), args.time.unwrap_or(Duration::MAX), args.plant)?,
    };
    Ok(if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn replay(seed: u64, plant: Option<Plant>) -> Result<bool> {
    let (report, mut out) = (run(seed, Options { plant, trace: true }), stdout().lock());
    report.trace.iter().flatten().try_for_each(|line| writeln!(out, "{line}"))?;
    let ending = report.violation.as_ref().map_or("converged".into(), ToString::to_string);
    writeln!(out, "seed {seed}, hash {:016x}: {ending}", report.hash())?;
    Ok(report.violation.is_none())
}

#[derive(Default)]
struct Search {
    left: Range<u64>,
    done: u64,
    counts: Counts,
    failures: Vec<String>,
}

fn search(seeds: Range<u64>, time: Duration, plant: Option<Plant>) -> Result<bool> {
    let print_panic = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        eprintln!("seed {} panics", SEED.get());
        print_panic(panic);
    }));
    let (began, search) = (Instant::now(), Mutex::new(Search { left: seeds, ..Search::default() }));
    let lock = || search.lock().unwrap_or_else(PoisonError::into_inner);
    let next_seed = || {
        let mut search = lock();
        (began.elapsed() < time && search.failures.len() < MAX_FAILURES).then(|| search.left.next())?
    };
    let work = || {
        while let Some(seed) = next_seed() {
            SEED.set(seed);
            let report = run(seed, Options { plant, trace: false });
            let mut search = lock();
            search.done += 1;
            report.counts.into_iter().for_each(|(what, count)| *search.counts.entry(what).or_default() += count);
            search.failures.extend(report.violation.map(|violation| format!("seed {seed}: {violation}")));
        }
    };
    thread::scope(|scope| {
        (0..thread::available_parallelism().map_or(1, usize::from)).for_each(|_| drop(scope.spawn(work)))
    });

    let (Search { done, counts, failures, .. }, mut out) = (std::mem::take(&mut *lock()), stdout().lock());
    counts.iter().try_for_each(|(what, count)| writeln!(out, "{count:>10} {what}"))?;
    failures.iter().try_for_each(|failure| writeln!(out, "{failure}"))?;
    writeln!(out, "{done} seeds in {:.1?}, of which {} failed", began.elapsed(), failures.len())?;
    Ok(done > 0 && failures.is_empty())
}
