use proptest::{collection::vec, prelude::*, sample::select};
use regex_lite::Regex;

use super::{for_all, nearly, refusal, valid};
use crate::oci::{Algorithm, Digest, Hasher};

#[test]
fn content_hashes_to_the_published_values() {
    for (algorithm, content, expected) in [
        (Algorithm::Sha256, "", "sha256:e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"),
        (Algorithm::Sha256, "abc", "sha256:ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"),
        (
            Algorithm::Sha512,
            "abc",
            "sha512:ddaf35a193617abacc417349ae20413112e6fa4e89a97ea20a9eeee64b55d39a\
             2192992a274fc1a836ba3c23a3feebbd454d4423643ce80e2a9ac94fa54ca49f",
        ),
    ] {
        let digest = Digest::of(algorithm, content.as_bytes());
        assert_eq!(digest.to_string(), expected);
        assert_eq!(digest, valid(expected));
        assert_eq!(digest.algorithm(), algorithm);
    }
}

#[test]
fn exactly_the_specs_grammar_is_accepted_and_printed_back() {
    let grammar = Regex::new("^(sha256:[0-9a-f]{64}|sha512:[0-9a-f]{128})$").unwrap();
    for_all(nearly("sha(256|512):([0-9a-f]{64}){1,2}"), |text| {
        let printed = text.parse::<Digest>().ok().map(|digest| digest.to_string());
        assert_eq!(printed, grammar.is_match(&text).then_some(text));
    });
}

#[test]
fn other_algorithms_and_upper_case_are_refused() {
    let hex = "ab".repeat(32);
    for text in [format!("SHA256:{hex}"), format!("sha256:{}", hex.to_uppercase()), format!("blake3:{hex}"), hex] {
        assert!(refusal(text.parse::<Digest>()).contains("64 lower-case hex digits"), "{text}");
    }
}

#[test]
fn a_digest_does_not_depend_on_how_the_content_was_cut() {
    for_all((select(&Algorithm::ALL[..]), vec(vec(any::<u8>(), 0..200), 0..6)), |(algorithm, pieces)| {
        let mut hasher = Hasher::new(algorithm);
        pieces.iter().for_each(|piece| hasher.update(piece));
        assert_eq!(hasher.finish(), Digest::of(algorithm, &pieces.concat()));
    });
}

#[test]
fn only_32_or_64_raw_bytes_make_a_digest() {
    for length in 0..130 {
        let bytes: Vec<u8> = (0..length).collect();
        let kept = Digest::from_bytes(&bytes).map(|digest| digest.as_bytes().to_vec());
        assert_eq!(kept, matches!(length, 32 | 64).then_some(bytes));
    }
}
