//! Sets of a Job's completion indexes, written as `1,3-5,7`.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;

/// Ordered runs that do not touch, so its size does not grow with the number of indexes in a run.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Indexes(Vec<Range<u32>>);

impl Indexes {
    pub fn count(&self) -> u32 {
        self.0.iter().map(|run| run.end - run.start).sum()
    }

    /// One more than the highest index.
    pub fn end(&self) -> u32 {
        self.0.last().map_or(0, |run| run.end)
    }

    pub fn contains(&self, index: u32) -> bool {
        self.next_absent(index) != index
    }

    /// The lowest index that is not in the set, and not below `from`.
    pub fn next_absent(&self, from: u32) -> u32 {
        let run = self.0.get(self.0.partition_point(|run| run.end <= from));
        run.filter(|run| run.start <= from).map_or(from, |run| run.end)
    }

    pub fn insert(&mut self, index: u32) {
        self.add(index..index.saturating_add(1));
    }

    fn add(&mut self, new: Range<u32>) {
        let touched =
            self.0.partition_point(|run| run.end < new.start)..self.0.partition_point(|run| run.start <= new.end);
        let merged =
            self.0[touched.clone()].iter().fold(new, |all, run| all.start.min(run.start)..all.end.max(run.end));
        self.0.splice(touched, [merged]);
    }

    /// Those of them that are below `end`.
    pub fn below(&self, end: u32) -> Self {
        Self(self.0.iter().filter(|run| run.start < end).map(|run| run.start..run.end.min(end)).collect())
    }

    pub fn count_shared(&self, other: &Self) -> u32 {
        let within = |run: &Range<u32>| -> u32 {
            let later = other.0.iter().skip(other.0.partition_point(|each| each.end <= run.start));
            later
                .take_while(|each| each.start < run.end)
                .map(|each| each.end.min(run.end) - each.start.max(run.start))
                .sum()
        };
        self.0.iter().map(within).sum()
    }
}

impl FromStr for Indexes {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let number = |digits: &str| {
            let index = digits.parse::<i32>().ok().and_then(|index| u32::try_from(index).ok());
            index.ok_or("must be indexes and ranges, such as 1,3-5")
        };
        let mut indexes = Self::default();
        for part in text.split(',').filter(|_| !text.is_empty()) {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            let (first, last) = (number(first)?, number(last)?);
            if first < indexes.end() || last < first {
                return Err("must be in increasing order");
            }
            indexes.add(first..last + 1);
        }
        Ok(indexes)
    }
}

impl fmt::Display for Indexes {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (position, Range { start, end }) in self.0.iter().enumerate() {
            write!(out, "{}{start}", if position == 0 { "" } else { "," })?;
            match end - start {
                ..=1 => {}
                2 => write!(out, ",{}", end - 1)?,
                _ => write!(out, "-{}", end - 1)?,
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_merge_and_read_back() {
        let mut indexes = Indexes::default();
        [7, 1, 5, 3, 4, 8, 4].into_iter().for_each(|index| indexes.insert(index));
        assert_eq!(indexes.to_string(), "1,3-5,7,8");
        assert_eq!("1,3-5,7,8".parse(), Ok(indexes.clone()));
        assert_eq!([0, 1, 3, 7].map(|from| indexes.next_absent(from)), [0, 2, 6, 9]);
        assert_eq!((indexes.below(5).count(), indexes.count_shared(&"0-3,5-7".parse().unwrap())), (3, 4));
        assert!(
            ["2,1", "1,1", "3-1", "1-2-3", "-1", "a", "1,", "4294967295"]
                .iter()
                .all(|bad| bad.parse::<Indexes>().is_err())
        );
    }
}
