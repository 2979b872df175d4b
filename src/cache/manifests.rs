//! Manifests by digest: from memory, else the disk, else the upstream.

use std::{sync::Arc, time::Duration};

use quick_cache::{Weighter, sync::Cache as Memory};

use super::{Cache, Error, Outcome, Pass};
use crate::{
    oci::{Digest, Manifest, Reference, Repository},
    store::Record,
    task::{Flight, Flights},
    upstream::{Fingerprint, Subject},
};

const MEMORY: u64 = 32 << 20;

pub struct Manifests {
    hot: Memory<(Repository, Digest), Arc<Manifest>, ByWeight>,
    lookups: Flights<((Repository, Fingerprint), Reference), Lookup>,
}

pub type Lookup = Result<Arc<Manifest>, Error>;

#[derive(Clone)]
struct ByWeight;

impl Manifests {
    pub fn new() -> Self {
        Self { hot: Memory::with_weighter(8192, MEMORY, ByWeight), lookups: Flights::new(4096, Duration::from_secs(5)) }
    }
}

impl Cache {
    pub async fn manifest(self: &Arc<Self>, pass: &Pass, digest: &Digest) -> Result<(Arc<Manifest>, Outcome), Error> {
        if let Some(manifest) = self.cached_manifest(pass, digest).await {
            return Ok((manifest, Outcome::Hit));
        }
        let reference = Reference::Digest(digest.clone());
        let flight = self.look_up(pass, reference.clone(), |cache, pass| async move {
            cache.confirm(&pass, &Subject::Manifest(reference.clone())).await?;
            cache.fetch_manifest(&pass, &reference).await
        })?;
        Ok((flight.answer().await.ok_or(Error::INTERRUPTED)??, Outcome::Miss))
    }

    /// One lookup for a reference, however many ask.
    pub(super) fn look_up<F>(
        self: &Arc<Self>,
        pass: &Pass,
        reference: Reference,
        work: impl FnOnce(Arc<Self>, Pass) -> F,
    ) -> Result<Flight<Lookup>, Error>
    where
        F: Future<Output = Lookup> + Send + 'static,
    {
        self.manifests
            .lookups
            .join((pass.key(), reference), || work(self.clone(), pass.clone()))
            .ok_or(Error::TOO_MANY_LOOKUPS)
    }

    pub(super) async fn cached_manifest(&self, pass: &Pass, digest: &Digest) -> Option<Arc<Manifest>> {
        if !pass.is_proven() {
            return None;
        }
        let repository = pass.repository();
        let Some(manifest) = self.manifests.hot.get(&(repository.clone(), digest.clone())) else {
            return Box::pin(self.load_manifest(pass, digest))
                .await
                .map(|manifest| self.remember(repository, manifest));
        };
        if !self.store.touch(digest) {
            // Evicted, yet in use again.
            let _ = Box::pin(self.store_manifest(repository, &manifest)).await;
        }
        Some(manifest)
    }

    async fn load_manifest(&self, pass: &Pass, digest: &Digest) -> Option<Manifest> {
        if let Some((manifest, _)) = self.stored_manifest(digest).await.filter(|(_, record)| pass.opens(record)) {
            return Some(manifest);
        }
        let manifest = self.borrow_manifest(pass, digest).await?;
        // If this fails, the next hit tries again.
        let _ = self.store_manifest(pass.repository(), &manifest).await;
        Some(manifest)
    }

    /// Drops a repository's manifests from memory, so that the store has the last word on them.
    pub fn forget_manifests(&self, repository: &Repository) {
        self.manifests.hot.retain(|(holder, _), _| holder != repository);
    }

    /// Whoever holds it.
    async fn stored_manifest(&self, digest: &Digest) -> Option<(Manifest, Record)> {
        let digest = self.store.contains(digest).then(|| digest.clone())?;
        self.try_on_disk("read a manifest", move |store| store.manifest(&digest)).await?
    }

    pub(super) async fn fetch_manifest(&self, pass: &Pass, reference: &Reference) -> Lookup {
        let manifest = match self.manifest_from_another_repository(pass, reference).await? {
            Some(manifest) => manifest,
            None => pass.remote.manifest(reference).await?,
        };
        self.prove(pass).await;
        if let Err(error) = self.store_manifest(pass.repository(), &manifest).await {
            tracing::warn!("serving the manifest {} without storing it: {error}", manifest.digest);
        }
        self.share_blob(&manifest.digest).await;
        Ok(self.remember(pass.repository(), manifest))
    }

    /// Asking whether this repository holds it too costs no quota, while fetching it again would.
    async fn manifest_from_another_repository(
        &self,
        pass: &Pass,
        reference: &Reference,
    ) -> Result<Option<Manifest>, Error> {
        let Reference::Digest(digest) = reference else { return Ok(None) };
        let Some((manifest, _)) = self.stored_manifest(digest).await else { return Ok(None) };
        match pass.remote.resolve(reference).await {
            Err(error) if error.is_absence() => Err(error.into()),
            answer => Ok(answer.is_ok_and(|confirmed| confirmed.as_ref() == Some(digest)).then_some(manifest)),
        }
    }

    async fn store_manifest(&self, repository: &Repository, manifest: &Manifest) -> std::io::Result<()> {
        let record =
            Record { size: 0, media_type: Some(manifest.media_type().to_owned()), holders: vec![repository.clone()] };
        let (digest, bytes) = (manifest.digest.clone(), manifest.bytes.clone());
        self.on_disk(move |store| store.put(&digest, bytes, record)).await
    }

    fn remember(&self, repository: &Repository, manifest: Manifest) -> Arc<Manifest> {
        let manifest = Arc::new(manifest);
        self.store.touch(&manifest.digest);
        self.manifests.hot.insert((repository.clone(), manifest.digest.clone()), manifest.clone());
        self.read_ahead.note(repository, &manifest);
        manifest
    }
}

impl Weighter<(Repository, Digest), Arc<Manifest>> for ByWeight {
    fn weight(&self, _: &(Repository, Digest), manifest: &Arc<Manifest>) -> u64 {
        manifest.weight()
    }
}
