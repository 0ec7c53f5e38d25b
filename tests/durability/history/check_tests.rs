//! The check accepts what a sound store may do, and rejects each thing that it may not.

use super::check::check;
use super::record::Outcome::{Got, Listed, Refused, Unknown, Wrote};
use super::record::Write::{Create, Delete, Update};
use super::record::{History, Operation, Outcome, Refusal, Seen, Stored, Watch};

/// After key 0 was created with value 10 at version 1, before time 2.
fn history<const N: usize>(later: [(u64, u64, Outcome); N]) -> History {
    let operations = [(0, 1, Wrote(Create(0, 10), 1))].into_iter().chain(later);
    let operations = operations.map(|(called, returned, outcome)| Operation { called, returned, outcome });
    History { operations: operations.collect(), ..History::default() }
}

fn got(value: u64, version: u64) -> Outcome {
    Got(0, Some(Stored { value, version }))
}

fn listed<const N: usize>(objects: [(usize, u64, u64); N], version: u64) -> Outcome {
    Listed(objects.map(|(key, value, version)| (key, Stored { value, version })).into(), version)
}

const PUT: super::record::Write = Update(0, 11, None);

#[test]
fn it_accepts_overlaps_and_every_fate_of_an_unanswered_write() {
    let sound = [
        ("reads beside a write", history([(2, 9, Wrote(PUT, 2)), (3, 4, got(10, 1)), (5, 6, got(11, 2))])),
        ("it never lands", history([(2, 3, Unknown(PUT)), (4, 5, got(10, 1))])),
        ("it lands late", history([(2, 3, Unknown(PUT)), (4, 5, got(10, 1)), (6, 7, got(11, 2))])),
        ("it lands unseen", history([(2, 3, Unknown(PUT)), (4, 5, Wrote(Update(0, 12, None), 3))])),
        (
            "only the second guess fits",
            history([(2, 3, Unknown(PUT)), (4, 5, Unknown(Delete(0, None))), (6, 7, Wrote(Create(0, 12), 3))]),
        ),
    ];
    for (what, history) in sound {
        assert_eq!(check(&history), Ok(()), "{what}");
    }
}

#[test]
fn it_rejects_what_no_single_store_could_answer() {
    let swap = |value| Update(0, value, Some(1));
    let unsound = [
        ("a stale read", history([(2, 3, Wrote(PUT, 2)), (4, 5, got(10, 1))])),
        ("a read that goes back", history([(2, 9, Wrote(PUT, 2)), (3, 4, got(11, 2)), (5, 6, got(10, 1))])),
        ("a read of the future", history([(2, 3, got(11, 2)), (4, 5, Unknown(PUT))])),
        ("a lost write", history([(2, 3, Got(0, None))])),
        ("two winners", history([(2, 5, Wrote(swap(11), 2)), (3, 6, Wrote(swap(12), 3))])),
        ("a false conflict", history([(2, 3, Refused(swap(11), Refusal::Conflict))])),
        (
            "a refused write lands",
            history([(2, 3, Refused(Create(0, 11), Refusal::AlreadyExists)), (4, 5, got(11, 2))]),
        ),
        ("a write lands twice", history([(2, 3, Unknown(PUT)), (4, 5, got(11, 2)), (6, 7, got(11, 3))])),
        ("versions against time", history([(2, 3, Wrote(Create(1, 11), 3)), (4, 5, Wrote(Create(2, 12), 2))])),
        ("a version from nowhere", history([(2, 3, Wrote(PUT, 3))])),
        ("a stale list", history([(2, 3, Wrote(Create(1, 11), 2)), (4, 5, listed([(0, 10, 1)], 1))])),
        (
            "a list that is no snapshot",
            history([
                (2, 9, Wrote(PUT, 2)),
                (3, 9, Wrote(Create(1, 12), 3)),
                (4, 9, listed([(0, 10, 1), (1, 12, 3)], 3)),
            ]),
        ),
    ];
    for (what, history) in unsound {
        assert!(check(&history).is_err_and(|why| why.starts_with("not linearizable")), "{what}");
    }
    let reused = history([(2, 3, Wrote(Create(1, 11), 1))]);
    assert!(check(&reused).unwrap_err().starts_with("clients disagree"));
}

#[test]
fn it_rejects_a_watch_that_is_not_the_run_of_the_writes() {
    let watched = |seen: &[Seen]| {
        let writes = history([(2, 3, Wrote(PUT, 2)), (4, 5, Wrote(Delete(0, None), 3))]);
        check(&History { watches: vec![Watch { after: 0, seen: seen.to_vec() }], ..writes })
    };
    let [one, two, three] = [(1, Some(10)), (2, Some(11)), (3, None)].map(|(at, value)| Seen::Event(at, (0, value)));
    assert_eq!(watched(&[Seen::Progress(0), one, two, three, Seen::Progress(3)]), Ok(()));
    let unsound: [(&[Seen], &str); 5] = [
        (&[one, three], "gap"),
        (&[one, Seen::Progress(2)], "gap"),
        (&[one, two, two], "out of order"),
        (&[one, Seen::Event(2, (0, Some(99)))], "disagree"),
        (&[one, two, three, Seen::Event(4, (1, Some(99)))], "not linearizable"),
    ];
    for (seen, why) in unsound {
        assert!(watched(seen).is_err_and(|found| found.contains(why)), "{seen:?}");
    }
}
