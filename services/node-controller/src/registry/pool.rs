//! The cluster's range, cut into one block for each node.

use std::net::Ipv4Addr;
use std::ops::Range;

use muster_objects::network::{Ipv4Net, overlap};

pub struct Pool {
    cluster: Ipv4Net,
    mask_size: u8,
    /// For each block, how many ranges touch it. A node may bring a range of its own, of any size.
    holders: Vec<u32>,
    free: usize,
    /// The search goes round from here, so that a freed block rests: a deleted node's machine may still be running.
    next: usize,
}

impl Pool {
    /// The sizes must have passed [`crate::RangeFlags::check`].
    pub fn new(cluster: Ipv4Net, mask_size: u8) -> Self {
        let blocks = 1 << (mask_size - cluster.prefix_len());
        Self { cluster, mask_size, holders: vec![0; blocks], free: blocks, next: 0 }
    }

    pub fn has_room(&self) -> bool {
        self.free > 0
    }

    pub fn why_full(&self) -> String {
        let Self { cluster, mask_size, .. } = self;
        format!("the pod range {cluster} is exhausted: every /{mask_size} in it belongs to a node")
    }

    /// Holds a free block.
    pub fn take(&mut self) -> Option<Ipv4Net> {
        let mut order = (self.next..self.holders.len()).chain(0..self.next);
        let block = order.find(|block| self.holders[*block] == 0)?;
        let first = self.cluster.network().to_bits() + (u32::try_from(block).ok()? << (32 - self.mask_size));
        let range = Ipv4Net::new(Ipv4Addr::from_bits(first), self.mask_size).ok()?;
        self.hold(range);
        self.next = block + 1;
        Some(range)
    }

    pub fn hold(&mut self, range: Ipv4Net) {
        for block in self.blocks(range) {
            self.free -= usize::from(self.holders[block] == 0);
            self.holders[block] += 1;
        }
    }

    /// Undoes one [`Self::hold`] or [`Self::take`].
    pub fn release(&mut self, range: Ipv4Net) {
        for block in self.blocks(range) {
            self.holders[block] -= 1;
            self.free += usize::from(self.holders[block] == 0);
        }
    }

    fn blocks(&self, range: Ipv4Net) -> Range<usize> {
        if !overlap(self.cluster, range) {
            return 0..0;
        }
        let (first, last) = (self.cluster.network(), self.cluster.broadcast());
        let block =
            |at: Ipv4Addr| ((at.clamp(first, last).to_bits() - first.to_bits()) >> (32 - self.mask_size)) as usize;
        block(range.network())..block(range.broadcast()) + 1
    }
}
