//! How much of an image is at hand, be it in the store or in an archive.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use super::{Digest, Manifest, Platform};

const MAX_DEPTH: usize = 8;

/// A place that holds content.
pub trait Holder {
    fn manifest(&self, digest: &Digest) -> Option<Arc<Manifest>>;
    fn size(&self, digest: &Digest) -> Option<u64>;
    /// What a config blob says that its image runs on.
    fn platform(&self, config: &Digest) -> Option<Platform>;
}

#[derive(Default)]
pub struct Tree {
    /// Everything of the image that is at hand, with its size.
    pub present: BTreeMap<Digest, u64>,
    /// The part of that which makes up whole platforms, and the indexes above them.
    pub whole: BTreeMap<Digest, u64>,
    pub platforms: Vec<Platform>,
    /// Whether at least one platform could be pulled from here alone.
    pub is_complete: bool,
}

impl Tree {
    pub fn of(holder: &impl Holder, top: &Digest) -> Self {
        let mut tree = Self::default();
        tree.visit(holder, top, None, MAX_DEPTH, &mut HashSet::new());
        tree.platforms.sort();
        tree.platforms.dedup();
        tree
    }

    fn visit(
        &mut self,
        holder: &impl Holder,
        digest: &Digest,
        platform: Option<&Platform>,
        depth: usize,
        seen: &mut HashSet<Digest>,
    ) {
        let Some(manifest) = holder.manifest(digest).filter(|_| depth > 0 && seen.insert(digest.clone())) else {
            return;
        };
        let mut own = vec![(digest.clone(), manifest.bytes.len() as u64)];
        let mut is_whole = true;
        for blob in manifest.config.iter().chain(&manifest.layers) {
            match holder.size(&blob.digest) {
                Some(size) => own.push((blob.digest.clone(), size)),
                None => is_whole &= blob.foreign,
            }
        }
        for child in &manifest.children {
            self.visit(holder, &child.digest, child.platform.as_ref(), depth - 1, seen);
        }
        self.present.extend(own.iter().cloned());
        if is_whole {
            self.whole.extend(own);
        }
        if is_whole && manifest.children.is_empty() && platform.is_none_or(Platform::is_real) {
            self.is_complete = true;
            self.platforms.extend(platform.cloned().or_else(|| holder.platform(&manifest.config.as_ref()?.digest)));
        }
    }
}
