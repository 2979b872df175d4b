use regex_lite::Regex;

use super::{for_all, nearly, refusal, valid};
use crate::oci::{Name, Reference, Registry, Repository, Tag};

/// From the distribution spec.
const NAME: &str = r"[a-z0-9]+((\.|_|__|-+)[a-z0-9]+)*(/[a-z0-9]+((\.|_|__|-+)[a-z0-9]+)*)*";
const TAG: &str = "[a-zA-Z0-9_][a-zA-Z0-9._-]{0,127}";

fn whole(grammar: &str) -> Regex {
    Regex::new(&format!("^(?:{grammar})$")).unwrap()
}

#[test]
fn names_follow_the_specs_grammar() {
    let grammar = whole(NAME);
    for_all(nearly(r"[a-z0-9]{1,2}((\.|_|__|-|---|/)[a-z0-9]{1,2}){0,4}"), |text| {
        let printed = text.parse::<Name>().ok().map(|name| name.to_string());
        assert_eq!(printed, grammar.is_match(&text).then_some(text));
    });
}

#[test]
fn names_that_could_leave_their_folder_are_refused() {
    for text in ["", ".", "..", "a/../b", "a/./b", "/a", "a/", "a//b", "a\\b", "a%2fb", "a\0"] {
        assert!(text.parse::<Name>().is_err(), "{text:?}");
    }
}

#[test]
fn tags_follow_the_specs_grammar() {
    let grammar = whole(TAG);
    for_all(nearly("[a-zA-Z0-9_]([a-zA-Z0-9._-]{0,4}|[a-z]{126,128})"), |text| {
        let printed = text.parse::<Tag>().ok().map(|tag| tag.to_string());
        assert_eq!(printed, grammar.is_match(&text).then_some(text));
    });
}

#[test]
fn lengths_are_limited_at_255_and_128() {
    assert!("a".repeat(255).parse::<Name>().is_ok());
    assert!("a".repeat(256).parse::<Name>().is_err());
    assert!("a".repeat(128).parse::<Tag>().is_ok());
    assert!("a".repeat(129).parse::<Tag>().is_err());
}

#[test]
fn a_colon_makes_a_reference_a_digest() {
    let hex = "0".repeat(64);
    assert!(matches!(valid(&format!("sha256:{hex}")), Reference::Digest(_)));
    assert!(matches!(valid(&format!("sha256-{hex}.sig")), Reference::Tag(_)));
    assert!(refusal("sha256:00".parse::<Reference>()).contains("not a valid digest"));
}

#[test]
fn registries_are_hosts_with_an_optional_port() {
    let label = "[a-z0-9]([a-z0-9-]*[a-z0-9])?";
    let grammar = whole(&format!(r"{label}(\.{label})*(:(?<port>[1-9][0-9]*))?"));
    for_all(nearly(r"[a-zA-Z0-9]{1,3}([.-][a-z]{1,3}){0,3}(:(443|5000|6553[56]))?"), |text| {
        let lower = text.to_ascii_lowercase();
        let is_valid = grammar
            .captures(&lower)
            .is_some_and(|parts| parts.name("port").is_none_or(|port| port.as_str().parse::<u16>().is_ok()));
        let printed = text.parse::<Registry>().ok().map(|registry| registry.to_string());
        assert_eq!(printed.as_deref(), is_valid.then(|| lower.trim_end_matches(":443")));
    });
}

#[test]
fn a_registry_has_one_spelling() {
    for (text, expected) in [
        ("Quay.IO:443", Some("quay.io")),
        ("index.docker.io", Some("docker.io")),
        ("REGISTRY-1.docker.io:443", Some("docker.io")),
        ("docker.io:5000", Some("docker.io:5000")),
        ("[2001:DB8::1]:5000", Some("[2001:db8::1]:5000")),
        ("[2001:db8::443]", Some("[2001:db8::443]")),
        ("2001:db8::1", None),
        ("[quay.io]", None),
        ("quay.io:443:443", None),
        ("quay.io:0", None),
        ("https://quay.io", None),
        ("user@quay.io", None),
    ] {
        assert_eq!(text.parse::<Registry>().ok().as_ref().map(Registry::as_str), expected, "{text}");
    }
}

#[test]
fn only_one_component_names_on_the_hub_gain_library() {
    for (text, expected) in [
        ("docker.io/nginx", "docker.io/library/nginx"),
        ("index.docker.io/library/nginx", "docker.io/library/nginx"),
        ("registry-1.docker.io/rancher/agent", "docker.io/rancher/agent"),
        ("docker.io/library", "docker.io/library/library"),
        ("quay.io/nginx", "quay.io/nginx"),
    ] {
        assert_eq!(valid::<Repository>(text).to_string(), expected);
    }
}

#[test]
fn a_printed_repository_reads_back_equal() {
    for_all(r"(docker\.io|index\.docker\.io|a\.example:5000)/([a-z]{1,5}(/[a-z]{1,5}){0,2}|a{245,255})", |text| {
        let repository: Repository = valid(&text);
        assert_eq!(valid::<Repository>(&repository.to_string()), repository);
    });
}

#[test]
fn a_port_matters_to_addressing_only_when_the_registry_names_one() {
    for (registry, authority, expected) in [
        ("docker.io", "registry-1.docker.io:443", true),
        ("quay.io", "QUAY.io.:5000", true),
        ("quay.io", "cdn.quay.io", false),
        ("a.example:5000", "a.example:5000", true),
        ("a.example:5000", "a.example:5443", false),
        ("a.example:5000", "a.example", false),
        ("[2001:db8::1]", "[2001:db8::1]:443", true),
    ] {
        assert_eq!(valid::<Registry>(registry).is_addressed_as(authority), expected, "{registry} as {authority}");
    }
}

#[test]
fn a_refusal_quotes_little_and_stays_on_one_line() {
    let message = refusal("a\r\n\x1b[2J".repeat(1000).parse::<Name>());
    assert!(message.len() < 400 && !message.contains(char::is_control), "{message}");
}
