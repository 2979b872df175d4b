//! A manifest's body, and the names and digests that point at one.

#![no_main]

use std::{fmt::Debug, str::FromStr};

use pullthru::internals::{Algorithm, Digest, Manifest, Name, Reference, Registry, Repository};
use serde_json::Value;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    manifest(bytes);
    let Ok(text) = str::from_utf8(bytes) else { return };
    // These have one spelling, and the other two are given one.
    assert!(printed::<Name>(text).into_iter().chain(printed::<Reference>(text)).all(|printed| printed == text));
    printed::<Registry>(text);
    printed::<Repository>(text);
});

/// Checks that a value prints as text that reads back equal and cannot climb out of a path.
fn printed<T: FromStr + ToString + PartialEq + Debug>(text: &str) -> Option<String> {
    let value: T = text.parse().ok()?;
    let printed = value.to_string();
    assert!(printed.split('/').all(|part| !part.is_empty() && !part.starts_with('.')));
    assert_eq!(printed.parse().ok(), Some(value));
    Some(printed)
}

/// Any JSON object is kept byte for byte, and every descriptor found is one that it lists, in its order.
fn manifest(bytes: &[u8]) {
    let json = serde_json::from_slice::<Value>(bytes).unwrap_or_default();
    let manifest = Manifest::parse(Digest::of(Algorithm::Sha256, bytes), None, bytes.to_vec().into());
    assert_eq!(manifest.is_some(), json.is_object());
    let Some(manifest) = manifest else { return };
    assert_eq!(manifest.bytes, bytes);
    assert!(!manifest.media_type().is_empty());
    for (key, found) in [("layers", &manifest.layers), ("manifests", &manifest.children)] {
        let mut listed = json[key].as_array().into_iter().flatten();
        for found in found {
            assert!(listed.any(|listed| listed["digest"] == found.digest.to_string() && listed["size"] == found.size));
        }
    }
}
