use base64::{Engine, prelude::BASE64_STANDARD};
use proptest::option;

use super::for_all;
use crate::{egress::Target, server::intercept};

fn outcome(head: &str) -> Result<String, u16> {
    let connect = intercept::parse(head.as_bytes());
    connect.map(|connect| connect.target.authority()).map_err(|problem| problem.status.as_u16())
}

fn outcome_for(authority: &str) -> Result<String, u16> {
    outcome(&format!("CONNECT {authority} HTTP/1.1\r\n\r\n"))
}

#[test]
fn a_head_gives_its_target_and_login() {
    let cases = (
        (r"[a-zA-Z]{1,6}(\.[a-zA-Z]{1,6}){0,2}", 1..=u16::MAX),
        option::of(("[a-z@\\\\]{1,6}", "[ -~é]{0,12}")),
        ("Proxy-Authorization: Basic|proxy-authorization:basic", "\r?\n", "1\\.[01]"),
    );
    for_all(cases, |((host, port), login, (header, end, version))| {
        let line = |(user, password): &(String, String)| {
            format!("{header} {}{end}", BASE64_STANDARD.encode(format!("{user}:{password}")))
        };
        let line = login.as_ref().map(line).unwrap_or_default();
        let head = format!("CONNECT {host}:{port} HTTP/{version}{end}Host: other.example{end}{line}{end}");
        let connect = intercept::parse(head.as_bytes()).ok().unwrap();
        assert_eq!(connect.target, Target { host: host.to_lowercase(), port, tls: true });
        assert_eq!(
            connect.login.as_ref().and_then(|login| login.user_and_password()),
            login.as_ref().map(|(user, password)| (user.as_str(), password.as_str()))
        );
    });
}

#[test]
fn a_target_has_one_spelling() {
    assert_eq!(outcome_for("Quay.IO.:443"), Ok("quay.io:443".into()));
    assert_eq!(outcome_for("[2001:DB8::1]:8443"), Ok("[2001:db8::1]:8443".into()));
}

#[test]
fn a_target_that_is_not_host_and_port_gets_400() {
    for authority in
        ["quay.io", "quay.io:", "quay.io:65536", "a@quay.io:443", "https://quay.io:443", "quay.io:443/", "/"]
    {
        assert_eq!(outcome_for(authority), Err(400), "{authority}");
    }
}

#[test]
fn a_target_without_a_host_gets_400() {
    for authority in [":443", ".:443", "[]:443"] {
        assert_eq!(outcome_for(authority), Err(400), "{authority}");
    }
}

#[test]
fn a_target_with_stray_brackets_gets_400() {
    for authority in ["a[2001:db8::1]:443", "a[b]:443"] {
        assert_eq!(outcome_for(authority), Err(400), "{authority}");
    }
}

#[test]
fn a_head_that_is_cut_short_gets_400() {
    let head = "CONNECT quay.io:443 HTTP/1.1\r\nHost: quay.io\r\n\r\n";
    for length in 0..head.len() {
        assert_eq!(outcome(&head[..length]), Err(400), "{length}");
    }
}

#[test]
fn other_methods_get_405() {
    assert_eq!(outcome("GET http://quay.io/v2/ HTTP/1.1\r\n\r\n"), Err(405));
}

#[test]
fn only_a_basic_login_with_content_counts() {
    for value in ["Bearer dTpw", "Basic", "Basic !!!", "Basic Og==", "Basic dXNlcg=="] {
        let head = format!("CONNECT quay.io:443 HTTP/1.1\r\nProxy-Authorization: {value}\r\n\r\n");
        assert!(intercept::parse(head.as_bytes()).is_ok_and(|connect| connect.login.is_none()), "{value}");
    }
}
