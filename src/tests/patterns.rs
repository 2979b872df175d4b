use proptest::collection::vec;

use super::{for_all, refusal, valid};
use crate::config::Patterns;

fn patterns(texts: &[impl ToString]) -> Result<Patterns, String> {
    texts.iter().map(ToString::to_string).collect::<Vec<_>>().try_into()
}

/// Tries every way to spend the stars.
fn model(pattern: &[u8], name: &[u8]) -> bool {
    match pattern {
        [] => name.is_empty(),
        [b'*', b'*', rest @ ..] => (0..=name.len()).any(|at| model(rest, &name[at..])),
        [b'*', rest @ ..] => (0..=name.len()).any(|at| !name[..at].contains(&b'/') && model(rest, &name[at..])),
        [byte, rest @ ..] => name.first() == Some(byte) && model(rest, &name[1..]),
    }
}

#[test]
fn one_star_stays_within_a_component_and_two_cross_them() {
    let pattern = r"(a\.io|\*\.io|\*|\*\*)(/(a|b|a\.b|\*|\*\*|a\*|\*b|a\*\*|\*\*\*)){1,3}";
    for_all((vec(pattern, 0..3), vec(r"[ab]\.io(/(a|b|ab|a\.b|aab)){1,3}", 8)), |(texts, names)| {
        let patterns = patterns(&texts).unwrap();
        for name in names {
            let expected = texts.iter().any(|text| model(text.as_bytes(), name.as_bytes()));
            assert_eq!(patterns.matches(&valid(&name)), expected, "{name}");
        }
    });
}

#[test]
fn a_pattern_may_spell_its_registry_as_clients_do() {
    for (pattern, name, expected) in [
        ("docker.io/nginx", "docker.io/library/nginx", true),
        ("index.docker.io/ngi*", "docker.io/library/nginx", true),
        ("docker.io/**", "docker.io/acme/app", true),
        (" Quay.io:443/acme/** ", "quay.io/acme/team/app", true),
        ("quay.io/acme/**", "quay.io/acme-other/app", false),
        ("quay.io/acme/**", "quay.io/acme", false),
        ("quay.io/**", "quay.io.example/app", false),
        ("[2001:db8::1]:5000/*", "[2001:db8::1]:5000/app", true),
        ("**", "a.example:5000/app", true),
    ] {
        assert_eq!(patterns(&[pattern]).unwrap().matches(&valid(name)), expected, "{pattern} and {name}");
    }
}

#[test]
fn a_pattern_that_can_match_nothing_is_refused() {
    for text in
        ["", "*", "nginx", "acme/*", "quay.io", "quay.io/", "quay.io/Acme/*", "quay.io/app:1", "https://quay.io/**"]
    {
        assert!(refusal(patterns(&[text])).contains("can match no repository"), "{text}");
    }
}

#[test]
fn a_star_does_not_excuse_a_pattern_that_can_match_nothing() {
    for text in ["**:latest", "**@sha256:*", "quay.io/**,ghcr.io/**", "*.io, *.com/**", "^.*/acme/**"] {
        assert!(patterns(&[text]).is_err(), "{text}");
    }
}
