//! Cuts what is missing of a blob into parts for several connections.

use std::{collections::VecDeque, ops::Range};

/// What the first request asks for, before the size is known. A blob this small takes one request.
pub const FIRST_PART: u64 = 8 << 20;
const SMALLEST_PART: u64 = 2 << 20;
const LARGEST_PART: u64 = 32 << 20;

/// Hands out parts in order, so that the prefix which clients can stream grows at the speed of all
/// connections together. Parts shrink towards the end, so that the connections finish together.
pub struct Plan {
    gaps: VecDeque<Range<u64>>,
    connections: u64,
}

impl Plan {
    pub fn new(gaps: Vec<Range<u64>>, connections: usize) -> Self {
        Self { gaps: gaps.into(), connections: connections as u64 }
    }
}

impl Iterator for Plan {
    type Item = Range<u64>;

    fn next(&mut self) -> Option<Range<u64>> {
        let remaining: u64 = self.gaps.iter().map(|gap| gap.end - gap.start).sum();
        let length = (remaining / (2 * self.connections)).clamp(SMALLEST_PART, LARGEST_PART);
        let gap = self.gaps.pop_front()?;
        if self.connections == 1 || gap.end - gap.start < length + SMALLEST_PART / 2 {
            return Some(gap);
        }
        self.gaps.push_front(gap.start + length..gap.end);
        Some(gap.start..gap.start + length)
    }
}
