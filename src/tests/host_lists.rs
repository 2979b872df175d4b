//! Every host here is only text to match.

use std::net::{Ipv4Addr, Ipv6Addr};

use proptest::{collection::vec, option, prelude::*};

use super::for_all;
use crate::config::HostList;

#[test]
fn a_domain_matches_itself_and_what_ends_in_its_labels() {
    let labels = || vec("a|b|ab", 1..4);
    let entry = (r"(\.|\*\.)?", labels(), option::of(1..3u16), any::<bool>());
    for_all((vec(entry, 0..4), ",|, | |;", labels(), 1..3u16), |(entries, separator, host, port)| {
        let texts = entries.iter().map(|(prefix, labels, only, shouted)| {
            let only = only.map(|port| format!(":{port}")).unwrap_or_default();
            let text = format!("{prefix}{}{only}", labels.join("."));
            if *shouted { text.to_uppercase() } else { text }
        });
        let texts: Vec<_> = texts.collect();
        let first = entries
            .iter()
            .position(|(_, labels, only, _)| host.ends_with(labels) && only.is_none_or(|only| only == port));
        let list = HostList::parse(&texts.join(&separator));
        assert_eq!(list.find(&host.join("."), port), first.map(|at| texts[at].as_str()));
    });
}

#[test]
fn an_ipv4_network_matches_addresses_that_share_its_leading_bits() {
    for_all((any::<u32>(), 0..=32u32, 0..32u32), |(network, length, flipped)| {
        let list = HostList::parse(&format!("{}/{length}", Ipv4Addr::from(network)));
        let address = Ipv4Addr::from(network ^ (1 << (31 - flipped)));
        for host in [address.to_string(), address.to_ipv6_mapped().to_string()] {
            assert_eq!(list.find(&host, 443).is_some(), flipped >= length, "{host}");
        }
    });
}

#[test]
fn an_ipv6_network_matches_addresses_that_share_its_leading_bits() {
    for_all((any::<u128>(), 0..=128u32, 0..128u32), |(network, length, flipped)| {
        let list = HostList::parse(&format!("{}/{length}", Ipv6Addr::from(network)));
        let address = Ipv6Addr::from(network ^ (1 << (127 - flipped)));
        assert_eq!(list.find(&format!("[{address}]"), 443).is_some(), flipped >= length);
    });
}

#[test]
fn stars_addresses_and_ports_match_as_written() {
    for (list, host, port, expected) in [
        ("", "a.example", 443, false),
        ("*", "a.example", 443, true),
        ("*", "192.0.2.1", 443, true),
        ("*:80", "a.example", 443, false),
        ("a.example.", "A.Example.", 443, true),
        ("\"a.example,b.example\"", "b.example", 443, true),
        ("192.0.2.1", "192.0.2.10", 443, false),
        ("192.0.2.1:5000", "192.0.2.1", 5000, true),
        ("192.0.2.1:5000", "192.0.2.1", 443, false),
        (".2.1", "192.0.2.1", 443, false),
        ("0.0.0.0/0", "a.example", 443, false),
        ("2001:db8::1", "2001:DB8:0::1", 443, true),
        ("2001:db8::1:443", "2001:db8::1", 443, false),
        ("[2001:db8::1]:443", "2001:db8::1", 443, true),
    ] {
        assert_eq!(HostList::parse(list).find(host, port).is_some(), expected, "{list} and {host}:{port}");
    }
}

#[test]
fn an_unusable_entry_is_set_aside_and_the_rest_works() {
    for word in ["<local>", "192.0.*", "http://b.example", "192.0.2.0/33", "b.example:http", ".", "*."] {
        let list = HostList::parse(&format!("{word},a.example"));
        assert_eq!(list.unusable, [word]);
        assert_eq!((list.find("a.example", 443), list.find("b.example", 443)), (Some("a.example"), None));
    }
}
