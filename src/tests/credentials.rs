use base64::{Engine, prelude::BASE64_STANDARD};
use proptest::{collection::btree_set, prelude::*};
use serde_json::{Value, json};

use super::{block_on, for_some, load, refusal, saved_forms, valid};
use crate::upstream::{Keychain, Login, keychain::Accounts};

fn keychain(content: impl AsRef<[u8]>) -> Keychain {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, content).unwrap();
    Keychain::open(&load("", &[], &[("access.credentials_file", file.path().to_str().unwrap())]).unwrap()).unwrap()
}

/// Each key's user is named after the key.
fn keychain_for<'a>(keys: impl IntoIterator<Item = &'a str>) -> Keychain {
    let auths: Value = keys.into_iter().map(|key| (key, json!({"username": key, "password": "p"}))).collect();
    keychain(json!({ "auths": auths }).to_string())
}

fn login(keychain: &Keychain, repository: &str) -> Option<(String, String)> {
    let login = block_on(keychain.login(&valid(repository))).unwrap()?;
    login.user_and_password().map(|(user, password)| (user.into(), password.into()))
}

#[test]
fn a_login_is_the_same_however_it_was_written_and_saved() {
    for_some(64, ("[a-z$+@é]{1,8}", "[ -~é]{1,80}", 0..5usize), |(user, password, form)| {
        let auth = BASE64_STANDARD.encode(format!("{user}:{password}"));
        let entry = &[
            json!({"username": user, "password": password, "auth": "", "email": "a@example.com"}),
            json!({"auth": auth}),
            json!({"auth": auth.trim_end_matches('=')}),
            json!({"auth": format!("{}\n{}", &auth[..2], &auth[2..])}),
            json!({"auth": BASE64_STANDARD.encode(format!("{user}:{password}\n"))}),
        ][form];
        for bytes in saved_forms(&format!("{:#}", json!({"auths": {"quay.io": entry}, "psFormat": "table"}))) {
            assert_eq!(login(&keychain(bytes), "quay.io/a/b"), Some((user.clone(), password.clone())));
        }
    });
}

#[test]
fn the_longest_key_that_leads_to_a_repository_wins() {
    let keys = btree_set(r"[ab]\.example(/(a|b|ab)){0,2}", 0..8);
    for_some(256, (keys, r"[ab]\.example(/(a|b|ab)){1,3}"), |(keys, repository)| {
        let leads = |key: &&String| format!("{repository}/").starts_with(&format!("{key}/"));
        let expected = keys.iter().filter(leads).max_by_key(|key| key.len()).cloned();
        let keychain = keychain_for(keys.iter().map(String::as_str));
        assert_eq!(keychain.covers(&valid(&repository)), expected.is_some());
        assert_eq!(login(&keychain, &repository).map(|(user, _)| user), expected);
    });
}

#[test]
fn a_key_applies_to_its_own_registry_however_it_is_spelled() {
    for (key, repository, expected) in [
        ("https://index.docker.io/v1/", "docker.io/acme/app", true),
        ("registry-1.docker.io", "docker.io/nginx", true),
        ("registry.hub.docker.com", "docker.io/nginx", true),
        ("https://Quay.io:443/v2/", "quay.io/acme/app", true),
        ("https://quay.io/v2/acme/", "quay.io/acme/app", true),
        ("https://index.docker.io/v1/access-token", "docker.io/acme/app", false),
        ("quay.io", "quay.io.example/acme/app", false),
        ("quay.io", "cdn.quay.io/acme/app", false),
        ("a.example:5000", "a.example/app", false),
        ("not a registry", "docker.io/nginx", false),
    ] {
        assert_eq!(login(&keychain_for([key]), repository).is_some(), expected, "{key} for {repository}");
    }
}

#[test]
fn a_key_may_name_a_repository_with_v1_in_its_path() {
    assert!(login(&keychain_for(["quay.io/acme/v1/app"]), "quay.io/acme/v1/app").is_some());
}

#[test]
fn an_identity_token_beats_the_login_beside_it() {
    let keychain = keychain(r#"{"auths": {"quay.io": {"auth": "dTpw", "identitytoken": "t"}}}"#);
    let found = block_on(keychain.login(&valid("quay.io/a"))).unwrap().unwrap();
    assert!(found.fingerprint == Login::identity_token("t").fingerprint);
}

#[test]
fn a_helper_covers_its_registry_and_a_store_covers_all() {
    for (file, expected) in [
        (r#"{"credHelpers": {"quay.io": "x"}}"#, [true, false]),
        (r#"{"auths": {"quay.io": {}}, "credsStore": "x"}"#, [true, true]),
        (r#"{"auths": {"quay.io": {}}, "credsStore": ""}"#, [false, false]),
    ] {
        assert_eq!(["quay.io/a", "ghcr.io/a"].map(|name| keychain(file).covers(&valid(name))), expected, "{file}");
    }
}

#[test]
fn a_bad_file_is_explained_without_being_quoted() {
    for (file, expected) in [
        ("user:hunter2", "not JSON (line 1"),
        ("{\n\"auths\": {\"quay.io\": \"hunter2\"}}", "config.json (line 2"),
        (r#"{"quay.io": {"auth": "hunter2"}}"#, "no auths"),
        (r#"{"auths": {"quay.io": {"auth": "user:hunter2"}}}"#, "quay.io: its auth is not the base64"),
        (r#"{"auths": {"quay.io": {"password": "hunter2"}}}"#, "both a username and a password"),
    ] {
        let message = refusal(Accounts::parse(file));
        assert!(message.contains(expected) && !message.contains("hunter2"), "{message}");
    }
}

#[test]
fn only_equal_logins_share_a_fingerprint() {
    let login = || ("[a:]{0,2}", "[a:]{0,2}");
    for_some(2048, (login(), login()).no_shrink(), |(one, other)| {
        let fingerprint = |(user, password): &(String, String)| Login::password(user, password).fingerprint;
        assert_eq!(fingerprint(&one) == fingerprint(&other), one == other);
    });
}
