//! Starts the layers that a client is about to ask for.

use std::sync::{Arc, Weak};

use quick_cache::sync::Cache as Memory;
use tokio::sync::Semaphore;

use super::{Cache, Pass};
use crate::oci::{Descriptor, Digest, Manifest, Repository};

/// Layers being read ahead, and images waiting for a turn, across all clients.
const DOWNLOADS: usize = 4;
const QUEUED_IMAGES: usize = 64;
const LAYERS_NOTED: usize = 256;
const MANIFESTS_PER_LAYER: usize = 8;

pub struct ReadAhead {
    /// The manifests in memory that list a blob.
    listed_in: Memory<(Repository, Digest), Vec<Weak<Manifest>>>,
    downloads: Arc<Semaphore>,
    queue: Arc<Semaphore>,
}

impl ReadAhead {
    pub fn new() -> Self {
        Self {
            listed_in: Memory::new(32_768),
            downloads: Arc::new(Semaphore::new(DOWNLOADS)),
            queue: Arc::new(Semaphore::new(QUEUED_IMAGES)),
        }
    }

    pub fn note(&self, repository: &Repository, manifest: &Arc<Manifest>) {
        for blob in manifest.blobs().take(LAYERS_NOTED) {
            let others = self
                .manifests_listing(repository, &blob.digest)
                .into_iter()
                .filter(|other| other.digest != manifest.digest);
            let all = [manifest.clone()].into_iter().chain(others).take(MANIFESTS_PER_LAYER);
            self.listed_in
                .insert((repository.clone(), blob.digest.clone()), all.map(|one| Arc::downgrade(&one)).collect());
        }
    }

    /// The size that one of the repository's manifests gives a blob.
    pub fn listed_size(&self, repository: &Repository, digest: &Digest) -> Option<u64> {
        let manifests = self.manifests_listing(repository, digest);
        manifests.first()?.blobs().find(|blob| blob.digest == *digest).map(|blob| blob.size)
    }

    /// The layers that follow this one in every manifest that has it. A layer that several platforms
    /// or tags share does not tell which of them is being pulled.
    fn layers_after(&self, repository: &Repository, digest: &Digest) -> Vec<Descriptor> {
        let manifests = self.manifests_listing(repository, digest);
        let mut tails = manifests.iter().map(|manifest| {
            let position = manifest.layers.iter().position(|layer| layer.digest == *digest);
            position.map_or(&[][..], |position| {
                &manifest.layers[position + 1..manifest.layers.len().min(position + LAYERS_NOTED)]
            })
        });
        let mut common = tails.next().unwrap_or_default().to_vec();
        for tail in tails {
            common.retain(|layer| tail.iter().any(|other| other.digest == layer.digest));
        }
        common
    }

    fn manifests_listing(&self, repository: &Repository, digest: &Digest) -> Vec<Arc<Manifest>> {
        let listed = self.listed_in.get(&(repository.clone(), digest.clone()));
        listed.iter().flatten().filter_map(Weak::upgrade).collect()
    }
}

impl Cache {
    /// Called once the client's own layer is on its way, so that nothing gets ahead of it.
    pub(super) fn read_ahead_of(self: &Arc<Self>, pass: &Pass, digest: &Digest) {
        if !self.config.cache.read_ahead || self.config.cache.offline {
            return;
        }
        let mut layers = self.read_ahead.layers_after(pass.repository(), digest);
        // A guess must not push much out of the cache, least of all the layers just before it.
        let mut room = Some(self.store.max_size() / 2);
        layers.retain(|layer| {
            self.needs_reading_ahead(layer) && {
                room = room.and_then(|room| room.checked_sub(layer.size));
                room.is_some()
            }
        });
        if layers.is_empty() {
            return;
        }
        let Ok(place) = self.read_ahead.queue.clone().try_acquire_owned() else { return };
        let (cache, pass) = (self.clone(), pass.clone());
        tokio::spawn(async move {
            cache.stopping.run_until_cancelled(cache.start_layers(&pass, layers)).await;
            drop(place);
        });
    }

    async fn start_layers(self: &Arc<Self>, pass: &Pass, layers: Vec<Descriptor>) -> Option<()> {
        for layer in layers {
            let turn = self.read_ahead.downloads.clone().acquire_owned().await.ok()?;
            // Half of the downloads are always left to clients.
            if self.fills.count() >= self.config.limits.downloads / 2 {
                return None;
            }
            if self.needs_reading_ahead(&layer) {
                let fill = self.fill(pass, &layer.digest).ok()?;
                tokio::spawn(async move {
                    fill.ended().await;
                    drop(turn);
                });
            }
        }
        Some(())
    }

    fn needs_reading_ahead(&self, layer: &Descriptor) -> bool {
        !layer.foreign && !self.store.contains(&layer.digest) && self.fills.get(&layer.digest).is_none()
    }
}
