use std::{collections::BTreeSet, ops::Range};

use proptest::{collection::vec, prelude::*};

use super::for_all;
use crate::store::Spans;

/// Includes empty and backward spans.
fn span() -> impl Strategy<Value = Range<u64>> {
    (0..40u64, 0..12u64).prop_map(|(start, length)| start..(start + length).saturating_sub(2))
}

#[test]
fn spans_behave_as_a_set_of_offsets() {
    for_all((vec(span(), 0..12), 0..20u64, 0..60u64), |(inserted, from, to)| {
        let (mut spans, mut model) = (Spans::default(), BTreeSet::new());
        for span in inserted {
            spans.insert(span.clone());
            model.extend(span);
            assert_eq!(spans.is_empty(), model.is_empty());
            assert_eq!(Some(spans.prefix()), (0..60).find(|at| !model.contains(at)));
            let gaps = spans.gaps(from..to);
            assert!(gaps.iter().all(|gap| !gap.is_empty()) && gaps.windows(2).all(|pair| pair[0].end < pair[1].start));
            assert!(gaps.into_iter().flatten().eq((from..to).filter(|at| !model.contains(at))));
        }
    });
}

#[test]
fn equal_sets_are_equal_however_they_were_built() {
    for_all(vec(span(), 0..12), |inserted| {
        let one_by_one: Vec<_> = inserted.iter().cloned().flatten().rev().map(|at| at..at + 1).collect();
        assert_eq!(Spans::from(inserted), Spans::from(one_by_one));
    });
}

#[test]
fn a_checkpoint_reads_back_and_a_disordered_one_is_put_right() {
    for_all(vec(span(), 0..12), |inserted| {
        let spans = Spans::from(inserted.clone());
        for json in [serde_json::to_string(&spans), serde_json::to_string(&inserted)] {
            assert_eq!(serde_json::from_str::<Spans>(&json.unwrap()).unwrap(), spans);
        }
    });
}

#[test]
fn the_largest_offsets_do_not_overflow() {
    let spans = Spans::from(vec![0..1, u64::MAX - 1..u64::MAX, 5..6]);
    assert_eq!(spans.gaps(0..u64::MAX), [1..5, 6..u64::MAX - 1]);
}
