//! Takes things out of the bucket: one image, or all that has not been used for a while.

use std::{
    collections::{HashMap, HashSet},
    time::SystemTime,
};

use super::{Bucket, Dated, Error, Key, SharedPin, SharedRecord};
use crate::{
    oci::{Digest, Manifest, Reference, Repository},
    store::{Pin, now_millis},
};

#[derive(Default)]
pub struct Trimmed {
    pub blobs: u64,
    pub bytes: u64,
}

impl Bucket {
    pub async fn pins(&self) -> Result<Vec<Pin>, Error> {
        let mut pins = Vec::new();
        for (key, _) in self.pin_versions().await? {
            // Guessing that an unreadable pin holds nothing could delete a pinned image.
            let shared: Dated<SharedPin> = self
                .document(&key)
                .await?
                .0
                .ok_or_else(|| Error::other(format!("{key} is damaged; delete it, and pin its image again")))?;
            pins.extend(shared.value.and_then(|shared| shared.pin));
        }
        Ok(pins)
    }

    /// Removes an image, and what no other image and no pin uses. Returns whether it was there.
    pub async fn remove_image(&self, repository: &Repository, reference: &Reference) -> Result<bool, Error> {
        let mut tags = self.tags(repository).await?;
        let (top, doomed): (_, Vec<_>) = match reference {
            Reference::Tag(tag) => (tags.remove(&Key::tag(repository, tag)), vec![Key::tag(repository, tag)]),
            Reference::Digest(digest) => {
                (Some(digest.clone()), tags.extract_if(|_, target| target == digest).map(|(key, _)| key).collect())
            }
        };
        let Some(top) = top else { return Ok(false) };
        for key in &doomed {
            self.set_name(key, &Dated { seen: now_millis(), value: None }).await?;
        }

        let manifests = self.manifests(repository).await?;
        let content = reachable(&manifests, [&top]);
        // A manifest that the image does not reach is another image's, or was pulled by its digest.
        let others = manifests.keys().filter(|digest| !content.contains(digest)).chain(tags.values());
        let mut kept = reachable(&manifests, others);
        let pins = self.pins().await?;
        kept.extend(pins.iter().flat_map(|pin| pin.content.keys()));
        for digest in content.difference(&kept) {
            self.release(digest, repository).await?;
            if manifests.contains_key(digest) {
                self.delete(&Key::manifest_mark(repository, digest)).await?;
            }
        }
        Ok(!doomed.is_empty() || manifests.contains_key(&top))
    }

    /// Removes what no replica has vouched for since `cutoff`, except pinned images.
    pub async fn trim(&self, cutoff: SystemTime, dry_run: bool) -> Result<Trimmed, Error> {
        let pins = self.pins().await?;
        let mut kept: HashSet<Digest> = pins.iter().flat_map(|pin| pin.content.keys().cloned()).collect();
        let pinned_tags: HashSet<_> =
            pins.iter().filter_map(|pin| pin.tag().map(|tag| Key::tag(&pin.repository, tag))).collect();
        let mut trimmed = Trimmed::default();
        // Records first, so that none is left pointing at a blob that is gone.
        for folder in ["records", "blobs", "repositories", "probes"] {
            let mut objects = self.listing(&Key::top(folder));
            while let Some((key, object)) = objects.next().await? {
                if SystemTime::from(object.last_modified) >= cutoff {
                    kept.extend(key.digest().filter(|_| folder == "records"));
                } else if !(key.digest().is_some_and(|digest| kept.contains(&digest))
                    || pinned_tags.contains(&key)
                    || key.0.ends_with("/_visibility"))
                {
                    if !dry_run {
                        self.delete(&key).await?;
                    }
                    trimmed.blobs += u64::from(folder == "blobs");
                    trimmed.bytes += object.size;
                }
            }
        }
        Ok(trimmed)
    }

    async fn tags(&self, repository: &Repository) -> Result<HashMap<Key, Digest>, Error> {
        let (mut tags, mut objects) = (HashMap::new(), self.listing(&Key::within(repository, "tags")));
        while let Some((key, _)) = objects.next().await? {
            tags.extend(self.read_name(&key).await?.and_then(|tag| tag.value).map(|digest| (key, digest)));
        }
        Ok(tags)
    }

    /// Each with the digests that it lists.
    async fn manifests(&self, repository: &Repository) -> Result<HashMap<Digest, Vec<Digest>>, Error> {
        let (mut manifests, mut objects) = (HashMap::new(), self.listing(&Key::within(repository, "manifests")));
        while let Some((key, _)) = objects.next().await? {
            if let Some(digest) = key.digest()
                && let Some(record) = self.read_record(&digest).await?
                && let Some(Manifest { config, layers, children, .. }) = self.read_manifest(&digest, &record).await?
            {
                manifests.insert(
                    digest,
                    config.into_iter().chain(layers).chain(children).map(|listed| listed.digest).collect(),
                );
            }
        }
        Ok(manifests)
    }

    /// Takes a repository off a blob's record, and deletes the blob if that was its last holder.
    async fn release(&self, digest: &Digest, repository: &Repository) -> Result<(), Error> {
        let without = |record: Option<SharedRecord>| {
            let mut record = record?;
            record.holders.retain(|holder| holder.repository != *repository);
            Some(record)
        };
        self.update(&Key::record(digest), without).await?;
        if self.read_record(digest).await?.is_none_or(|record| record.holders.is_empty()) {
            self.delete(&Key::record(digest)).await?;
            self.delete(&Key::blob(digest)).await?;
        }
        Ok(())
    }
}

fn reachable<'a>(
    manifests: &'a HashMap<Digest, Vec<Digest>>,
    from: impl IntoIterator<Item = &'a Digest>,
) -> HashSet<&'a Digest> {
    let (mut found, mut waiting) = (HashSet::new(), Vec::from_iter(from));
    while let Some(digest) = waiting.pop() {
        if found.insert(digest) {
            waiting.extend(manifests.get(digest).into_iter().flatten());
        }
    }
    found
}
