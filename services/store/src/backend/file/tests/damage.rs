//! A damaged file opens with all its data, if the damage hit nothing that matters, or is refused. It is never changed.

use std::fs;

use fastrand::Rng;

use super::{Contents, Disk, Head, Volume, new_disks};
use crate::backend::Backend;
use crate::backend::file::{DataFile, FILE_NAME, SEAL_NAME};

/// redb's header and its two commit slots, of which the first bytes have no checksum.
const HEADER_BYTES: usize = 320;
const UNCHECKED_BYTES: usize = 32;
const PAGE_BYTES: usize = 4096;

struct Specimen {
    file: Vec<u8>,
    seal: Vec<u8>,
    contents: Contents,
}

impl Specimen {
    /// As a store leaves it when it is killed, and when it stops in order.
    fn both() -> [Self; 2] {
        let ([file, seal], mut random, mut contents) = (new_disks(), Rng::with_seed(1), Contents::default());
        let mut volume = Volume::open(file.clone(), seal.clone()).unwrap();
        for _ in 0..6 {
            let (next, entries, after) = contents.change(&mut random, 1500);
            assert!(volume.commit(contents.head, next, &entries).unwrap());
            contents = after;
        }
        let killed = Self { file: file.bytes(), seal: seal.bytes(), contents: contents.clone() };
        drop(volume);
        [killed, Self { file: file.bytes(), seal: seal.bytes(), contents }]
    }

    /// The refusal, if there is one.
    fn open_as(&self, damaged: Vec<u8>, what: &str) -> Option<String> {
        let (file, seal) = (Disk::holding(damaged.clone()), Disk::holding(self.seal.clone()));
        let found = Volume::open(file.clone(), seal.clone()).and_then(|volume| Contents::of(&volume));
        assert!(file.bytes() == damaged && seal.bytes() == self.seal, "{what}: overwritten");
        let refusal = found.map(|found| assert!(found == self.contents, "{what}: other data, of {:?}", found.head));
        let refusal = refusal.err().map(|error| format!("{error:#}"));
        assert!(refusal.as_ref().is_none_or(|text| text.starts_with("it is damaged")), "{what}: {refusal:?}");
        refusal
    }

    fn flip(&self, place: usize, bit: u8) -> Option<String> {
        let mut damaged = self.file.clone();
        damaged[place] ^= 1 << bit;
        self.open_as(damaged, &format!("bit {bit} of byte {place}"))
    }

    fn used_pages(&self) -> impl Iterator<Item = usize> {
        let pages = self.file.chunks(PAGE_BYTES).enumerate().skip(1);
        pages.filter(|(_, page)| *page != [0; PAGE_BYTES]).map(|(index, _)| index * PAGE_BYTES)
    }
}

#[test]
fn a_flipped_bit_in_the_header_never_gives_other_data() {
    for specimen in Specimen::both() {
        let unchecked = (0..UNCHECKED_BYTES).flat_map(|place| (0..8).map(move |bit| (place, bit)));
        let checked = (UNCHECKED_BYTES..HEADER_BYTES).step_by(3).map(|place| (place, place as u8 % 8));
        assert!(unchecked.chain(checked).filter_map(|(place, bit)| specimen.flip(place, bit)).count() > 0);
    }
}

#[test]
fn damage_to_any_page_never_gives_other_data() {
    let (mut random, mut refusals) = (Rng::with_seed(2), Vec::new());
    for specimen in Specimen::both() {
        for page in specimen.used_pages() {
            // A page starts with its type, its count and its offsets.
            for place in [0, 2, 3, random.usize(4..32), random.usize(32..128), random.usize(..PAGE_BYTES)] {
                refusals.extend(specimen.flip(page + place, random.u8(..8)));
            }
            let mut damaged = specimen.file.clone();
            random.fill(&mut damaged[page + 1..page + PAGE_BYTES]);
            refusals.extend(specimen.open_as(damaged, &format!("garbage at {page}")));
            refusals.extend(specimen.open_as(specimen.file[..page].to_vec(), &format!("cut at {page}")));
        }
    }
    // Here redb alone would have served the commit before the last.
    assert!(refusals.iter().any(|refusal| refusal.contains("ends at version 5, but version 6 was stored")));
}

#[test]
fn what_is_no_data_file_is_refused() {
    for specimen in Specimen::both() {
        let start = |length: usize| specimen.file[..length].to_vec();
        for damaged in [start(0), start(5), start(100), start(5000), vec![0; 1 << 20], b"garbage".repeat(9999)] {
            let what = format!("{} bytes", damaged.len());
            assert!(specimen.open_as(damaged, &what).is_some(), "{what}");
        }
    }
}

#[test]
fn a_damaged_seal_does_not_hold_back_sound_data() {
    let [mut specimen, _] = Specimen::both();
    let digit = specimen.seal.iter().position(|byte| *byte == b'6').unwrap();
    specimen.seal[digit] = b'7';
    assert_eq!(specimen.open_as(specimen.file.clone(), "a damaged seal"), None);
}

#[tokio::test]
async fn a_missing_or_older_file_is_accepted_only_once_the_seal_is_removed() {
    let folder = tempfile::tempdir().unwrap();
    let (file, open) = (folder.path().join(FILE_NAME), || DataFile::new(folder.path()));
    let [first, second] = [1, 2].map(|version| Head { format: 1, epoch: 1, version });
    assert!(open().commit(None, first, Vec::new()).await.unwrap());
    let older = fs::read(&file).unwrap();
    assert!(open().commit(Some(first), second, Vec::new()).await.unwrap());

    fs::remove_file(&file).unwrap();
    assert!(open().head().await.unwrap_err().to_string().starts_with("it is missing"));
    fs::write(&file, older).unwrap();
    assert!(open().head().await.unwrap_err().to_string().contains("an older copy"));
    fs::remove_file(folder.path().join(SEAL_NAME)).unwrap();
    assert_eq!(open().head().await.unwrap(), Some(first));
}
