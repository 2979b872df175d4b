use proptest::{option, prelude::*};
use regex_lite::Regex;

use super::{for_all, nearly};
use crate::oci::{ByteRange, ContentRange};

fn selected(header: &str, size: u64) -> Option<Vec<u64>> {
    ByteRange::parse(header).unwrap().within(size).map(Iterator::collect)
}

#[test]
fn a_range_selects_the_offsets_between_its_ends() {
    for_all((0..24u64, option::of(0..24u64), 0..20u64), |(first, last, size)| {
        let header = format!("bytes={first}-{}", last.map(|last| last.to_string()).unwrap_or_default());
        let expected: Vec<_> = (0..size).filter(|&at| at >= first && last.is_none_or(|last| at <= last)).collect();
        assert_eq!(selected(&header, size), (!expected.is_empty()).then_some(expected));
    });
}

#[test]
fn a_suffix_selects_the_last_offsets() {
    for_all((0..24u64, 0..20u64), |(length, size)| {
        let expected: Vec<_> = (0..size).filter(|at| size - at <= length).collect();
        assert_eq!(selected(&format!("bytes=-{length}"), size), (!expected.is_empty()).then_some(expected));
    });
}

#[test]
fn a_printed_range_reads_back_equal() {
    for_all(any::<(u64, Option<u64>)>(), |(first, last)| {
        for range in [ByteRange::From { first, last }, ByteRange::Suffix(first)] {
            assert_eq!(ByteRange::parse(&range.to_string()), Some(range));
        }
    });
}

#[test]
fn anything_but_one_byte_range_is_ignored() {
    let grammar = Regex::new(r"^\s*(?i:bytes)\s*=\s*(\d+-\d*|-\d+)\s*$").unwrap();
    for_all(nearly("(bytes|Bytes|items)=[0-9]{0,3}-[0-9]{0,3}(,5-6)?"), |header| {
        assert_eq!(ByteRange::parse(&header).is_some(), grammar.is_match(&header));
    });
}

#[test]
fn numbers_beyond_64_bits_lie_past_the_end() {
    let huge = "9".repeat(30);
    assert_eq!(selected(&format!("bytes=1-{huge}"), 3), Some(vec![1, 2]));
    assert_eq!(selected(&format!("bytes=-{huge}"), 3), Some(vec![0, 1, 2]));
    assert_eq!(selected(&format!("bytes={huge}-"), 3), None);
}

#[test]
fn a_content_range_must_lie_within_its_size() {
    for_all((0..12u64, 0..12u64, option::of(0..12u64)), |(first, last, size)| {
        let header = format!("bytes {first}-{last}/{}", size.map_or("*".into(), |size| size.to_string()));
        let is_valid = first <= last && size.is_none_or(|size| last < size);
        assert_eq!(ContentRange::parse(&header), is_valid.then_some(ContentRange { span: first..last + 1, size }));
    });
}

#[test]
fn malformed_content_ranges_are_refused() {
    for header in [
        "",
        "bytes */10",
        "bytes 0-9",
        "bytes 0-/10",
        "bytes +0-9/10",
        "items 0-9/10",
        "bytes 0-18446744073709551615/*",
    ] {
        assert_eq!(ContentRange::parse(header), None, "{header}");
    }
}
