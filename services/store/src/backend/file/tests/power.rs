//! Power cuts and kills at any step of an open, a commit or a close.

use anyhow::{Context, Result, ensure};
use fastrand::Rng;

use super::disk::Power;
use super::{Contents, Volume, new_disks};

const SEEDS: u64 = 20;
const LIVES: usize = 6;
const COMMITS_A_LIFE: usize = 5;

/// After each cut the file holds every acknowledged commit, and the one under way wholly or not at all.
fn survives(seed: u64, ignores_syncs: bool) -> Result<()> {
    let mut random = Rng::with_seed(seed);
    let [mut file, seal] = new_disks();
    file.ignores_syncs = ignores_syncs;
    let (mut acknowledged, mut under_way) = (Contents::default(), None);
    for life in 0..LIVES {
        let power = Power::lasting(random.usize(1..60));
        match Volume::open(file.on(&power), seal.on(&power)) {
            Err(_) if power.is_off() => {}
            Err(error) => return Err(error).context(format!("life {life}")),
            Ok(mut volume) => {
                let found = Contents::of(&volume)?;
                ensure!(
                    found == acknowledged || under_way.take().is_some_and(|whole| found == whole),
                    "life {life} finds {:?}, and {:?} was acknowledged",
                    found.head,
                    acknowledged.head
                );
                (acknowledged, under_way) = (found, None);
                for _ in 0..COMMITS_A_LIFE {
                    let (next, entries, after) = acknowledged.change(&mut random, 20_000);
                    let landed = volume.commit(acknowledged.head, next, &entries);
                    if landed.is_err() && power.is_off() {
                        under_way = Some(after);
                        break;
                    }
                    assert!(landed.unwrap());
                    acknowledged = after;
                }
            }
        }
        // Otherwise only the process died, and what it left unsynced is at stake in the next cut.
        if random.u8(..4) > 0 {
            file.cut_power(&mut random);
            seal.cut_power(&mut random);
        }
    }
    Ok(())
}

#[test]
fn a_power_cut_loses_nothing_that_was_acknowledged() {
    let seeds = std::env::var("MUSTER_POWER_CUT_SEEDS").map_or(SEEDS, |count| count.parse().unwrap());
    for seed in 0..seeds {
        survives(seed, false).unwrap_or_else(|error| panic!("seed {seed}: {error:#}"));
    }
}

#[test]
fn without_syncs_the_same_cuts_lose_commits() {
    let mut failures = (0..SEEDS).filter_map(|seed| survives(seed, true).err());
    assert!(failures.any(|error| error.to_string().contains("was acknowledged")));
}
