//! Signatures and other referrers, which an archive holds only when they are named.

use std::{collections::HashSet, io};

use serde_json::Value;

use super::inventory::Cached;
use crate::{
    archive::Packed,
    cache::Cache,
    oci::{Digest, Reference},
};

/// The names of what is cached, refers to one of `images`, and is not among them.
pub async fn left_out(cache: &Cache, inventory: &[Cached], images: &[Packed]) -> io::Result<Vec<String>> {
    let mut names = Vec::new();
    for cached in inventory {
        let neighbours = images.iter().filter(|image| image.repository == cached.repository);
        let exported: HashSet<_> = neighbours.flat_map(|image| image.content.keys()).collect();
        if exported.is_empty() || exported.contains(&cached.listed.digest) {
            continue;
        }
        let subject = match subject_in_tag(&cached.reference) {
            None => subject_in_manifest(cache, cached.listed.digest.clone()).await?,
            subject => subject,
        };
        if subject.is_some_and(|subject| exported.contains(&subject)) {
            names.push(cached.listed.name.clone());
        }
    }
    Ok(names)
}

/// As in cosign's `sha256-<hex>.sig`.
fn subject_in_tag(reference: &Reference) -> Option<Digest> {
    let Reference::Tag(tag) = reference else { return None };
    tag.to_string().split('.').next()?.replacen('-', ":", 1).parse().ok()
}

async fn subject_in_manifest(cache: &Cache, digest: Digest) -> io::Result<Option<Digest>> {
    let stored = cache.on_disk(move |store| store.manifest(&digest)).await?;
    let json = stored.and_then(|(manifest, _)| serde_json::from_slice::<Value>(&manifest.bytes).ok());
    Ok(json.and_then(|json| json["subject"]["digest"].as_str()?.parse().ok()))
}
