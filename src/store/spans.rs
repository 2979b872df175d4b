use std::ops::Range;

use serde::{Deserialize, Serialize};

/// A set of byte offsets, as sorted spans that do not touch.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Vec<Range<u64>>")]
pub struct Spans(Vec<Range<u64>>);

impl Spans {
    pub fn insert(&mut self, new: Range<u64>) {
        if new.is_empty() {
            return;
        }
        let first = self.0.partition_point(|span| span.end < new.start);
        let after = self.0.partition_point(|span| span.start <= new.end);
        let merged =
            self.0[first..after].iter().fold(new, |all, span| all.start.min(span.start)..all.end.max(span.end));
        self.0.splice(first..after, [merged]);
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// How far the set reaches from zero without a gap.
    pub fn prefix(&self) -> u64 {
        self.0.first().filter(|span| span.start == 0).map_or(0, |span| span.end)
    }

    /// The parts of `within` that are not in the set.
    pub fn gaps(&self, within: Range<u64>) -> Vec<Range<u64>> {
        let starts = [0].into_iter().chain(self.0.iter().map(|span| span.end));
        let ends = self.0.iter().map(|span| span.start).chain([u64::MAX]);
        starts
            .zip(ends)
            .map(|(start, end)| start.max(within.start)..end.min(within.end))
            .filter(|gap| !gap.is_empty())
            .collect()
    }
}

impl From<Vec<Range<u64>>> for Spans {
    fn from(spans: Vec<Range<u64>>) -> Self {
        let mut set = Self::default();
        spans.into_iter().for_each(|span| set.insert(span));
        set
    }
}
