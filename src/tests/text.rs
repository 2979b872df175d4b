use proptest::collection::vec;

use super::{for_all, refusal, saved_forms};
use crate::text::{decode, excerpt};

#[test]
fn text_is_the_same_however_it_was_saved() {
    for_all("[ -~\t\n\né語🦀]{0,40}", |text| {
        for bytes in saved_forms(&text) {
            assert_eq!(decode(&bytes).unwrap(), text);
        }
    });
}

#[test]
fn marks_between_concatenated_files_are_dropped() {
    assert_eq!(decode("\u{feff}a\r\n\u{feff}b\n".as_bytes()).unwrap(), "a\nb\n");
}

#[test]
fn a_byte_of_another_encoding_is_refused_with_its_line() {
    for_all(vec("[a-zé]{0,5}\r?\n", 0..6), |lines| {
        let message = refusal(decode(&[lines.concat().as_bytes(), b"caf\xe9\nmore\n"].concat()));
        assert!(message.starts_with(&format!("line {} is not UTF-8", lines.len() + 1)), "{message}");
    });
}

#[test]
fn half_a_surrogate_pair_is_refused() {
    assert!(refusal(decode(b"\xff\xfe\x3e\xd8a\0")).contains("UTF-16"));
}

#[test]
fn an_excerpt_is_the_start_with_controls_blanked_and_the_cut_marked() {
    for_all(("[a-c é🦀\r\n\x1b\u{85}]{0,12}", 0..12usize), |(text, limit)| {
        let chars: Vec<_> = text.replace(['\r', '\n', '\x1b', '\u{85}'], " ").chars().collect();
        let expected = if chars.len() > limit { [&chars[..limit], &['…']].concat() } else { chars };
        assert_eq!(excerpt(&text, limit), String::from_iter(expected));
    });
}
