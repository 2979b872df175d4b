use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use proptest::{option, sample::select};

use super::{for_all, refusal, valid};
use crate::config::{Proxy, ProxyChoice, ProxyKind};

#[test]
fn a_url_gives_back_the_parts_it_was_made_of() {
    let schemes = vec![
        ("", ProxyKind::Http, 80),
        ("HTTP://", ProxyKind::Http, 80),
        ("https://", ProxyKind::Https, 443),
        ("socks5://", ProxyKind::Socks5, 1080),
        ("socks5h://", ProxyKind::Socks5, 1080),
    ];
    let cases = (
        select(schemes),
        option::of(("[ -~é]{1,8}", "[ -~é]{0,8}")),
        r"[a-zA-Z]{1,6}\.example|192\.0\.2\.[1-9]|\[2001:db8::[1-9]\]",
        (option::of(1..=u16::MAX), "/?"),
    );
    for_all(cases, |((scheme, kind, default_port), login, host, (port, slash))| {
        let escape = |text: &str| utf8_percent_encode(text, NON_ALPHANUMERIC).to_string();
        let before = login.as_ref().map(|(user, password)| format!("{}:{}@", escape(user), escape(password)));
        let after = port.map(|port| format!(":{port}"));
        let proxy: Proxy =
            valid(&format!("{scheme}{}{host}{}{slash}", before.unwrap_or_default(), after.unwrap_or_default()));
        assert_eq!(proxy.to_string(), format!("{}:{}", host.to_lowercase(), port.unwrap_or(default_port)));
        assert_eq!((proxy.kind, proxy.login), (kind, login));
    });
}

#[test]
fn a_password_needs_no_escapes_but_for_percent() {
    for_all(("[a-zA-Z\\\\@.]{1,8}", "[ -$&-~]{0,12}"), |(user, password)| {
        let proxy: Proxy = valid(&format!("http://{user}:{password}@proxy.example:3128"));
        assert_eq!(proxy.to_string(), "proxy.example:3128");
        assert_eq!(proxy.login, Some((user, password)));
    });
}

#[test]
fn a_printed_choice_is_complete_and_masked() {
    for (text, printed) in [
        ("Direct", "direct"),
        ("proxy.example:3128", "http://proxy.example:3128"),
        (" \"http://proxy.example:3128/\" ", "http://proxy.example:3128"),
        ("https://user:hunter2@proxy.example", "https://***:***@proxy.example:443"),
        ("socks5h://token@[2001:db8::1]", "socks5://***:***@[2001:db8::1]:1080"),
        ("http://@proxy.example", "http://proxy.example:80"),
    ] {
        assert_eq!(valid::<ProxyChoice>(text).to_string(), printed);
    }
}

#[test]
fn a_malformed_url_is_refused_without_being_quoted() {
    for text in [
        "http://",
        "http://user:hunter2@",
        "http://user:hunter2",
        "ftp://user:hunter2@proxy.example",
        "http://user:hunter2@proxy.example:0",
        "http://user:hunter2@proxy.example:65536",
        "http://user:hunter2@proxy example",
        "http://user:hunter2@proxy.example/proxy.pac",
        "http//proxy.example:3128",
        "http://http://proxy.example",
    ] {
        assert!(!refusal(text.parse::<ProxyChoice>()).contains("hunter2"), "{text}");
    }
}
