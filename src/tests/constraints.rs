use proptest::{collection::vec, prelude::*};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, GeneralSubtree, IsCa, KeyPair, NameConstraints};
use rustls::{
    RootCertStore, client::verify_server_cert_signed_by_trust_anchor, crypto::aws_lc_rs, pki_types::UnixTime,
};

use super::{for_some, valid};
use crate::tls::constraints::{permits, permitting};

type Ca = CertifiedIssuer<'static, KeyPair>;

fn ca(constraints: Option<NameConstraints>) -> Ca {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.name_constraints = constraints;
    CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap()
}

/// The verdict of a real verifier on a certificate that `ca` signed for `name`.
fn client_accepts(ca: &Ca, name: &str) -> bool {
    let leaf = CertificateParams::new([name.to_owned()]).unwrap().signed_by(&KeyPair::generate().unwrap(), ca).unwrap();
    let mut roots = RootCertStore::empty();
    roots.add(ca.der().clone()).unwrap();
    let (leaf, algorithms) = (leaf.der().try_into().unwrap(), aws_lc_rs::default_provider());
    let algorithms = algorithms.signature_verification_algorithms.all;
    verify_server_cert_signed_by_trust_anchor(&leaf, &roots, &[], UnixTime::now(), algorithms).is_ok()
}

#[test]
fn a_name_is_permitted_exactly_when_a_client_would_accept_it() {
    let subtree = || {
        prop_oneof![
            r"\.?((a|b|ab|A)\.){0,2}example".prop_map(GeneralSubtree::DnsName),
            r"192\.0\.2\.[04]/3[0-2]|2001:db8::[04]/12[6-8]"
                .prop_map(|network| GeneralSubtree::IpAddress(network.parse().unwrap())),
        ]
    };
    let name = r"((a|b|ab)\.){0,3}example|192\.0\.2\.[0-7]|2001:db8::[1-7]";
    for_some(128, (vec(subtree(), 0..4), vec(subtree(), 0..2), vec(name, 4)), |(permitted, excluded, names)| {
        let ca = ca(Some(NameConstraints { permitted_subtrees: permitted, excluded_subtrees: excluded }));
        for name in names {
            assert_eq!(permits(ca.der(), &valid(&name)), client_accepts(&ca, &name), "{name}");
        }
    });
}

#[test]
fn our_constraints_permit_the_names_and_their_subdomains_and_nothing_else() {
    let ca = ca(Some(permitting(&["quay.io", "*.corp.example", "192.0.2.1", "2001:db8::1"].map(valid))));
    for (name, expected) in [
        ("quay.io", true),
        ("cdn.quay.io", true),
        ("*.corp.example", true),
        ("192.0.2.1", true),
        ("2001:db8::1", true),
        ("notquay.io", false),
        ("quay.io.example", false),
        ("io", false),
        ("192.0.2.2", false),
        ("2001:db8::2", false),
    ] {
        assert_eq!([permits(ca.der(), &valid(name)), client_accepts(&ca, name)], [expected; 2], "{name}");
    }
}

#[test]
fn a_ca_without_constraints_permits_all_and_a_damaged_one_nothing() {
    let ca = ca(None);
    assert!(permits(ca.der(), &valid("a.example")) && permits(ca.der(), &valid("192.0.2.1")));
    assert!(!permits(&ca.der()[..40].into(), &valid("a.example")));
}
