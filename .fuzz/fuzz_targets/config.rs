//! A configuration file, and the same text as the value of one setting.

#![no_main]

use pullthru::internals::{HostList, Patterns, Proxy, Repository, Sources};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(text) = str::from_utf8(bytes) else { return };
    file(text);
    proxy(text);
    hosts(text);
    pattern(text);
});

/// A refusal is one line. What is accepted prints as a file that means the same.
fn file(text: &str) {
    let environment = [("XDG_DATA_HOME".to_owned(), "/xdg".to_owned())].into_iter().collect();
    let sources = Sources { environment, ..Sources::default() };
    let print = |text: &str| sources.load_text(text).map(|config| toml::to_string(&config).unwrap());
    match print(text) {
        Ok(printed) => assert_eq!(print(&printed).unwrap(), printed),
        Err(error) => assert!(!format!("{error:#}").contains(char::is_control), "{error:#}"),
    }
}

/// A proxy prints as its address and nothing of its login.
fn proxy(text: &str) {
    let Ok(proxy) = text.parse::<Proxy>() else { return };
    let again: Proxy = proxy.to_string().parse().unwrap();
    assert_eq!((again.host, again.port, again.login), (proxy.host, proxy.port, None));
}

/// An entry that matches does so alone too, whatever stood around it.
fn hosts(text: &str) {
    let list = HostList::parse(text);
    for host in ["a.corp.example", "192.0.2.1", "2001:db8::1"] {
        if let Some(entry) = list.find(host, 443) {
            assert_eq!(HostList::parse(entry).find(host, 443), Some(entry));
        }
    }
}

/// A pattern without stars matches the repository that it spells.
fn pattern(text: &str) {
    if let Ok(repository) = text.parse::<Repository>()
        && let Ok(patterns) = Patterns::try_from(vec![text.to_owned()])
        // A name this long has no room for `library/`.
        && text.len() < 248
    {
        assert!(patterns.matches(&repository));
    }
}
