//! Fetches a whole image ahead of need.

use std::{
    collections::{BTreeMap, HashSet},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use futures_util::{StreamExt, future::BoxFuture, stream};

use super::{Cache, Content, Error, Image, Locator, Outcome, Pass, Visitor, fill::Progress};
use crate::{
    oci::{Algorithm, Descriptor, Digest, Manifest, Platform, Repository},
    store::{Lease, Pin, Scope, charge, now_millis},
    text,
    upstream::{Listing, Subject},
};

const LAYERS_AT_ONCE: usize = 3;
const MAX_CONFIG_SIZE: usize = 1 << 20;
const MAX_MANIFESTS: usize = 1024;
const MAX_REFERRER_PAGES: usize = 16;
/// Where signatures go in registries that have no referrers API, and where cosign has always put them.
const ATTACHMENT_SUFFIXES: [&str; 4] = ["", ".sig", ".att", ".sbom"];

/// An image that is whole in the store, and stays so while this lives.
pub struct Gathered {
    pub pin: Pin,
    /// Whether a tag or a list of referrers was taken as last seen, since the upstream did not confirm it.
    pub is_stale: bool,
    _leases: Vec<Lease>,
}

/// Bytes, for a progress bar.
#[derive(Default)]
pub struct Tally {
    pub done: AtomicU64,
    pub total: AtomicU64,
}

/// What an image consists of, as far as it has been read.
#[derive(Default)]
struct Survey {
    content: BTreeMap<Digest, u64>,
    blobs: Vec<Digest>,
    leases: Vec<Lease>,
    /// Those that its indexes name, in scope or not.
    platforms: Vec<Platform>,
    configs: Vec<Digest>,
    is_stale: bool,
}

impl Tally {
    pub fn add(&self, bytes: u64) {
        self.done.fetch_add(bytes, Relaxed);
    }
}

impl Cache {
    /// Boxed, because a moved tag leads here and this leads to tags.
    pub fn gather<'a>(
        self: &'a Arc<Self>,
        image: &'a Image,
        scope: &'a Scope,
        tally: &'a Tally,
    ) -> BoxFuture<'a, Result<Gathered, Error>> {
        Box::pin(async move {
            let (seen, subject) = (now_millis(), Subject::Manifest(image.reference.clone()));
            let (Content::Manifest(top), outcome) =
                self.get(&image.locator, &subject, false, &Visitor::Operator).await?
            else {
                return Err(Error::INTERRUPTED);
            };
            let repository = self.settled_repository(&image.locator).await?;
            let pass = self.admit(&repository, &subject, &Visitor::Operator).await?;
            // A pin only ever widens, or pinning a second platform would release the first.
            let earlier = self.pins.get(&repository, &image.reference);
            let scope = earlier.map_or_else(|| scope.clone(), |pin| pin.scope.union(scope));

            let Survey { content, blobs, leases, platforms, configs, is_stale } =
                self.survey(&pass, top.clone(), &scope).await?;
            check_platforms(&platforms, &scope.platforms, Platform::covers)?;
            self.check_room(&content)?;
            self.check_guessed_cap(&content)?;
            if platforms.is_empty() {
                // Configs often leave the variant out.
                let suits = |wanted: &Platform, own: &Platform| wanted.covers(own) || own.covers(wanted);
                check_platforms(&self.platforms_of(&pass, configs).await?, &scope.platforms, suits)?;
            }
            tally.total.store(blobs.iter().map(|digest| content[digest]).sum(), Relaxed);
            let fetches: Vec<_> = blobs.iter().map(|digest| self.keep_blob(&pass, digest, tally)).collect();
            let results: Vec<_> = stream::iter(fetches).buffer_unordered(LAYERS_AT_ONCE).collect().await;
            results.into_iter().collect::<Result<(), _>>()?;
            if let Some(lost) = content.keys().find(|digest| !self.store.touch(digest)) {
                return Err(Error::Unfit(format!(
                    "{lost} could not be stored; check the disk's free space and cache.max_size"
                )));
            }
            let pin = Pin {
                repository,
                reference: image.reference.clone(),
                digest: top.digest.clone(),
                scope,
                content,
                seen,
            };
            Ok(Gathered { pin, is_stale: is_stale || outcome == Outcome::Stale, _leases: leases })
        })
    }

    /// Refuses to evict for `content` under a cap that the server may not share.
    pub fn check_guessed_cap(&self, content: &BTreeMap<Digest, u64>) -> Result<(), Error> {
        let missing = content.iter().filter(|(digest, _)| !self.store.contains(digest));
        let needed = missing.map(|(_, size)| charge(*size)).fold(self.store.used(), u64::saturating_add);
        if !self.config.is_cap_a_guess || needed <= self.store.max_size() {
            return Ok(());
        }
        Err(Error::Unfit(format!(
            "it would evict images to stay under the default of {}; give the server's --config, or set cache.max_size",
            text::size(self.store.max_size())
        )))
    }

    /// An artifact's config names none.
    async fn platforms_of(self: &Arc<Self>, pass: &Pass, configs: Vec<Digest>) -> Result<Vec<Platform>, Error> {
        let mut platforms = Vec::new();
        for digest in configs {
            self.keep_blob(pass, &digest, &Tally::default()).await?;
            let config = self.on_disk(move |store| store.get_bytes(&digest, MAX_CONFIG_SIZE)).await?;
            platforms.extend(config.and_then(|(bytes, _)| Platform::of_config(&bytes)).filter(Platform::is_real));
        }
        Ok(platforms)
    }

    async fn settled_repository(&self, locator: &Locator) -> Result<Repository, Error> {
        self.candidates(locator).await?.into_iter().next().ok_or(Error::INTERRUPTED)
    }

    async fn survey(self: &Arc<Self>, pass: &Pass, top: Arc<Manifest>, scope: &Scope) -> Result<Survey, Error> {
        let (mut survey, mut seen) = (Survey::default(), HashSet::new());
        // What refers to an image is taken whole, and is not searched for referrers of its own.
        let mut waiting = vec![(top, true)];
        while let Some((manifest, is_image)) = waiting.pop() {
            if !seen.insert(manifest.digest.clone()) {
                continue;
            }
            self.include(&mut survey, &manifest.digest, manifest.bytes.len() as u64);
            for blob in manifest.blobs() {
                if self.include(&mut survey, &blob.digest, blob.size) {
                    survey.blobs.push(blob.digest.clone());
                }
            }
            if is_image {
                let named = manifest.children.iter().filter_map(|child| child.platform.clone());
                survey.platforms.extend(named.filter(Platform::is_real));
                survey.configs.extend(manifest.config.iter().map(|config| config.digest.clone()));
            }
            let children = manifest.children.iter().filter(|child| !is_image || is_in_scope(child, scope));
            let mut next: Vec<_> =
                children.map(|child| (child.digest.clone(), is_image && is_runnable(child))).collect();
            if is_image && scope.referrers {
                next.extend(
                    self.referrers(pass, &manifest.digest, &mut survey)
                        .await?
                        .into_iter()
                        .map(|digest| (digest, false)),
                );
            }
            if seen.len() + waiting.len() + next.len() > MAX_MANIFESTS {
                return Err(Error::Unfit(format!("it has more than {MAX_MANIFESTS} manifests")));
            }
            for (digest, is_image) in next {
                survey.leases.push(self.store.lease(&digest));
                waiting.push((self.manifest(pass, &digest).await?.0, is_image));
            }
        }
        Ok(survey)
    }

    /// Returns whether it is new.
    fn include(&self, survey: &mut Survey, digest: &Digest, size: u64) -> bool {
        survey.leases.push(self.store.lease(digest));
        survey.content.insert(digest.clone(), size).is_none()
    }

    /// Also caches the lists and tags by which clients will look for them.
    async fn referrers(
        self: &Arc<Self>,
        pass: &Pass,
        subject: &Digest,
        survey: &mut Survey,
    ) -> Result<Vec<Digest>, Error> {
        let (mut found, mut query) = (Vec::new(), Some(String::new()));
        for _ in 0..MAX_REFERRER_PAGES {
            let Some(asked) = query.take() else { break };
            let listing = Listing { referrers_of: Some(subject.clone()), query: asked };
            let Some((page, outcome)) = if_present(self.page(pass, &listing).await)? else { break };
            survey.is_stale |= outcome == Outcome::Stale;
            let digest = Digest::of(Algorithm::Sha256, &page.body);
            self.include(survey, &digest, page.body.len() as u64);
            found.extend(
                Manifest::parse(digest, None, page.body)
                    .into_iter()
                    .flat_map(|index| index.children)
                    .map(|child| child.digest),
            );
            query = page.next;
        }
        let stem = format!("{}-{}", subject.algorithm().name(), &subject.hex()[..64]);
        for tag in ATTACHMENT_SUFFIXES.iter().filter_map(|suffix| format!("{stem}{suffix}").parse().ok()) {
            if let Some((manifest, outcome)) = if_present(self.tagged(pass, &tag).await)? {
                survey.is_stale |= outcome == Outcome::Stale;
                found.push(manifest.digest.clone());
            }
        }
        Ok(found)
    }

    async fn keep_blob(self: &Arc<Self>, pass: &Pass, digest: &Digest, tally: &Tally) -> Result<(), Error> {
        let blob = self.blob(pass, digest).await?.0;
        let mut counted = 0;
        if let Some(mut progress) = blob.progress() {
            // The channel closes when the blob has been stored, or never will be.
            while {
                let arrived = progress.borrow_and_update().arrived().max(counted);
                tally.add(arrived - std::mem::replace(&mut counted, arrived));
                progress.changed().await.is_ok()
            } {}
            match &*progress.borrow() {
                Progress::Failed(error) => return Err(error.clone()),
                Progress::Uncached(handover) => {
                    return Err(Error::Unfit(format!("{digest} cannot be stored: {}", handover.reason)));
                }
                _ => {}
            }
        }
        tally.add(blob.size.saturating_sub(counted));
        Ok(())
    }
}

fn is_runnable(child: &Descriptor) -> bool {
    child.platform.as_ref().is_none_or(Platform::is_real)
}

pub(super) fn is_in_scope(child: &Descriptor, scope: &Scope) -> bool {
    match &child.platform {
        Some(platform) if !scope.platforms.is_empty() => {
            scope.platforms.iter().any(|wanted| wanted.covers(platform)) || scope.referrers && !platform.is_real()
        }
        _ => true,
    }
}

fn check_platforms(
    offered: &[Platform],
    wanted: &[Platform],
    suits: fn(&Platform, &Platform) -> bool,
) -> Result<(), Error> {
    match wanted.iter().find(|wanted| !offered.is_empty() && !offered.iter().any(|platform| suits(wanted, platform))) {
        Some(missing) => Err(Error::Unfit(format!("it has no {missing}, only {offered:?}; choose with --platform"))),
        None => Ok(()),
    }
}

fn if_present<T>(result: Result<T, Error>) -> Result<Option<T>, Error> {
    match result {
        Err(error) if error.is_absence() => Ok(None),
        other => other.map(Some),
    }
}
