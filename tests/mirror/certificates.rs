//! The local CA, and certificates from elsewhere.

use std::{fs, os::unix::fs::PermissionsExt};

use aws_lc_rs::{
    encoding::AsDer,
    signature::{ECDSA_P256_SHA256_ASN1_SIGNING, EcdsaKeyPair},
};
use rcgen::KeyPair;
use rustls::pki_types::{CertificateDer, pem::PemObject};
use rustls::{SignatureAlgorithm, crypto::aws_lc_rs::DEFAULT_CIPHER_SUITES};

use crate::support::*;

const SUPPLIED: &str = "tls = { cert = 'secret/tls.crt', key = 'secret/tls.key' }";

/// Updates a mounted Secret as Kubernetes does: the files are links through `..data`, which is swapped.
fn mount_secret(site: &Site, cert: &str, key: &str) {
    let version = format!("..{}", fastrand::u64(..));
    for (name, text) in [("tls.crt", cert), ("tls.key", key)] {
        site.write(&format!("secret/{version}/{name}"), text);
        let _ = std::os::unix::fs::symlink(format!("..data/{name}"), site.path("secret").join(name));
    }
    std::os::unix::fs::symlink(version, site.path("secret/..new")).unwrap();
    fs::rename(site.path("secret/..new"), site.path("secret/..data")).unwrap();
}

fn presents(mirror: &Mirror, identity: &Identity) -> bool {
    mirror.trusting(&CA.pem()).connect().is_ok_and(|connection| connection.certificates[0] == identity.certificate)
}

fn pkcs8() -> (KeyPair, String) {
    let key = new_key();
    let text = key.serialize_pem();
    (key, text)
}

fn pkcs1() -> (KeyPair, String) {
    let key = KeyPair::generate_for(&rcgen::PKCS_RSA_SHA256).unwrap();
    let (_, wrapper) = x509_parser::der_parser::parse_der(key.serialized_der()).unwrap();
    let text = pem("RSA PRIVATE KEY", wrapper.as_sequence().unwrap()[2].as_slice().unwrap());
    (key, text)
}

fn sec1() -> (KeyPair, String) {
    let key = new_key();
    let pair = EcdsaKeyPair::from_pkcs8(&ECDSA_P256_SHA256_ASN1_SIGNING, key.serialized_der()).unwrap();
    (key, pem("EC PRIVATE KEY", pair.private_key().as_der().unwrap().as_ref()))
}

#[test]
fn the_ca_is_made_once_with_a_key_that_only_its_owner_reads() {
    let site = Site::new();
    let printed = site.run(&["ca"]).assert_ok();
    for _ in 0..2 {
        assert_eq!(site.serve().trusting(&printed).get("/ca.crt").text(), printed);
    }
    assert_eq!(fs::metadata(site.path("data/ca/ca.key")).unwrap().permissions().mode() & 0o777, 0o600);
    assert_omits(&printed, &["PRIVATE"]);
}

#[test]
fn ca_prints_a_bundle_or_a_fingerprint_while_the_server_runs() {
    let site = Site::new();
    let (_mirror, ca) = (site.serve(), site.read("data/ca/ca.crt"));
    assert_eq!(site.run(&["ca", "--bundle"]).assert_ok(), SYSTEM_CA.pem() + &ca);
    let der = Content::new("", CertificateDer::from_pem_slice(ca.as_bytes()).unwrap().to_vec());
    let printed = site.run(&["ca", "--fingerprint"]).assert_ok().to_lowercase().replace(':', "");
    assert_eq!(printed.trim().trim_start_matches("sha256"), der.hex());
}

#[test]
fn a_ca_that_lost_its_key_is_not_silently_replaced() {
    let site = Site::new();
    let ca = site.run(&["ca"]).assert_ok();
    fs::remove_file(site.path("data/ca/ca.key")).unwrap();
    site.run(&["serve"]).assert_fails(&["ca.key"]);
    assert_eq!(site.read("data/ca/ca.crt"), ca);
}

#[test]
fn the_ca_signs_our_names_and_the_upstreams_and_no_others() {
    let site = Site::with("tls.names = ['mirror.test', '*.edge.test']");
    let mirror = site.serve();
    for name in ["localhost", "127.0.0.1", "mirror.test", "a.edge.test", "quay.io", "registry-1.docker.io"] {
        mirror.addressing(name).get("/v2/").assert_status(200);
    }
    for name in ["other.test", "cdn.quay.io", "auth.docker.io"] {
        let refusal = mirror.addressing(name).connect().err().expect(name);
        assert_mentions(&refusal.to_string(), &["not valid for name"]);
    }
}

#[test]
fn a_constrained_ca_cannot_vouch_for_other_names() {
    let site = Site::with("tls.name_constraints = true\nlisten.intercept = '127.0.0.1:0'");
    let (image, mirror) = (site.quay.image(APP), site.serve());
    mirror.intercepting("quay.io").pull(APP, &image);
    mirror.addressing("127.0.0.1").get("/v2/").assert_status(200);
    drop(mirror);

    let ca = site.read("data/ca/ca.crt");
    let issuer =
        rcgen::Issuer::from_ca_cert_pem(&ca, KeyPair::from_pem(&site.read("data/ca/ca.key")).unwrap()).unwrap();
    for (name, is_permitted) in [("quay.io", true), ("other.test", false)] {
        let key = new_key();
        let certificate =
            rcgen::CertificateParams::new([name.into()]).unwrap().signed_by(&key, &issuer).unwrap().into();
        let server = Registry::presenting(Some(&Identity { certificate, key }));
        assert_eq!(Client::plain(server.address()).trusting(&ca).addressing(name).connect().is_ok(), is_permitted);
    }
}

#[test]
fn a_name_added_after_the_ca_was_constrained_is_reported_and_spoils_no_other() {
    let site = Site::with("tls.name_constraints = true\nlisten.intercept = '127.0.0.1:0'");
    site.run(&["ca"]).assert_ok();
    let mirror = site.point("other.test", &site.quay.url()).set("tls.names = ['late.test']").serve();
    mirror.await_log(&["name constraints", "late.test"]);
    mirror.pull("other.test/acme/app", &site.quay.image(APP));
    let refusal = Client::plain(mirror.listener("intercept")).request("CONNECT", "other.test:443");
    assert_mentions(&refusal.assert_status(403).text(), &["name constraints"]);
}

#[test]
fn a_supplied_intermediate_signs_so_that_nodes_need_only_the_corporate_root() {
    let root = Authority::new("Corp Root");
    let intermediate = root.intermediate("Corp Mirrors");
    let site = Site::with("tls = { ca_cert = 'ca.pem', ca_key = 'ca.key' }\nlisten.intercept = '127.0.0.1:0'");
    site.write("ca.pem", intermediate.pem());
    site.write("ca.key", intermediate.key_pem());
    let (image, mirror) = (site.quay.image(APP), site.serve());
    mirror.trusting(&root.pem()).get("/v2/").assert_status(200);
    mirror.intercepting("quay.io").trusting(&root.pem()).pull(APP, &image);
    assert_eq!(site.run(&["ca"]).assert_ok(), intermediate.pem());
    assert!(!site.path("data/ca/ca.key").exists());
}

#[test]
fn a_supplied_ca_that_cannot_sign_stops_the_start() {
    let (site, leaf) = (Site::with("tls = { ca_cert = 'ca.pem', ca_key = 'ca.key' }"), CA.issue());
    site.write("ca.key", leaf.key.serialize_pem());
    for (certificate, cause) in [(leaf.pem(), "CA:TRUE"), (CA.pem(), "not the key of")] {
        site.write("ca.pem", certificate);
        site.run(&["serve"]).assert_fails(&["tls.ca_cert", "ca.pem", cause]);
    }
}

#[test]
fn a_pair_in_any_key_format_takes_over_from_the_local_ca_and_drops_no_connection() {
    let formats = [pkcs1, pkcs8, sec1];
    in_parallel(formats.len(), |number| {
        let ((key, key_text), site) = (formats[number](), Site::with(SUPPLIED));
        // cert-manager's Secret is absent or empty until the certificate is issued.
        if number > 0 {
            mount_secret(&site, "", "");
        }
        let (identity, mirror) = (CA.issue_with(key, |_| {}), site.serve());
        let mut open = mirror.connect().unwrap();
        open.request("GET", "/v2/").unwrap().assert_status(200);
        mount_secret(&site, &identity.pem(), &key_text);
        eventually("the supplied certificate is served", || presents(&mirror, &identity));
        open.request("GET", "/v2/").unwrap().assert_status(200);
        mirror.addressing("quay.io").get("/v2/").assert_status(200);
    });
}

#[test]
fn a_bad_pair_is_logged_by_path_and_the_last_good_one_stays() {
    let (site, [first, second]) = (Site::with(SUPPLIED), [CA.issue(), CA.issue()]);
    mount_secret(&site, &first.pem(), &first.key.serialize_pem());
    let mirror = site.serve();
    assert!(presents(&mirror, &first));
    mount_secret(&site, &second.pem(), &first.key.serialize_pem());
    mirror.await_log(&["WARN", "secret/tls.crt", "does not belong"]);
    assert!(presents(&mirror, &first));
    mount_secret(&site, &second.pem(), &second.key.serialize_pem());
    eventually("the renewed certificate is served", || presents(&mirror, &second));
}

#[test]
fn every_cipher_suite_that_fits_the_key_carries_a_blob() {
    for ((key, text), kind) in [(pkcs8(), SignatureAlgorithm::ECDSA), (pkcs1(), SignatureAlgorithm::RSA)] {
        let site = Site::with(SUPPLIED);
        mount_secret(&site, &CA.issue_with(key, |_| {}).pem(), &text);
        let (blob, mirror) = (site.hub.blob(APP, 100 * KIB), site.serve());
        let suites: Vec<_> =
            DEFAULT_CIPHER_SUITES.iter().filter(|suite| suite.usable_for_signature_algorithm(kind)).collect();
        assert_eq!(suites.len(), 6, "three each of TLS 1.2 and 1.3");
        for suite in suites {
            mirror.offering(&[*suite], &CA.pem()).fetch(APP, &blob);
        }
    }
}
