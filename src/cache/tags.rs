//! Tags: believed for `cache.tag_ttl`, then revalidated, and served stale when that fails.

use std::{sync::Arc, time::Duration};

use quick_cache::sync::Cache as Memory;
use tokio::time::{Instant, timeout, timeout_at};

use super::{Cache, Error, Outcome, Pass, manifests::Lookup};
use crate::{
    bucket::Key,
    oci::{Digest, Manifest, Reference, Repository, Tag},
    store::{TagRecord, now_millis},
    task::Flight,
    upstream::{Identity, Subject},
};

/// How long a request with a cached answer waits for a better one: normally, and once the upstream is silent.
const PATIENCE: Duration = Duration::from_millis(2500);
const PATIENCE_IN_SILENCE: Duration = Duration::from_millis(300);
/// The bucket's part of that time. The upstream is blamed when it runs out, so it must have had most.
const BUCKET_PATIENCE: Duration = Duration::from_millis(500);
/// Spares a failing upstream a question for every request.
const REST_AFTER_FAILURE: Duration = Duration::from_secs(1);

pub struct Tags(Memory<(Repository, Tag), Known>);

#[derive(Clone)]
struct Known {
    record: TagRecord,
    failed: Option<Instant>,
}

impl Known {
    fn is_resting(&self) -> bool {
        self.failed.is_some_and(|failed| failed.elapsed() < REST_AFTER_FAILURE)
    }
}

impl Tags {
    pub fn new() -> Self {
        Self(Memory::new(32_768))
    }
}

impl Cache {
    pub async fn tagged(self: &Arc<Self>, pass: &Pass, tag: &Tag) -> Result<(Arc<Manifest>, Outcome), Error> {
        let mut cached = self.cached_tag(pass, tag).await;
        if cached.is_none() && Box::pin(self.borrow_tag(pass, tag, None)).await.is_some() {
            cached = Box::pin(self.cached_tag(pass, tag)).await;
        }
        match cached {
            Some((known, manifest)) if self.is_fresh(&known) => {
                let is_cut_off = self.config.cache.offline || pass.remote.upstream.health.is_failing();
                Ok((
                    if is_cut_off { Box::pin(self.whole_or_pinned(pass, tag, manifest)).await } else { manifest },
                    Outcome::Hit,
                ))
            }
            Some((known, manifest)) if known.is_resting() => {
                Ok((Box::pin(self.whole_or_pinned(pass, tag, manifest)).await, Outcome::Stale))
            }
            cached => Box::pin(self.revalidated(pass, tag, cached.map(|(_, manifest)| manifest))).await,
        }
    }

    async fn cached_tag(&self, pass: &Pass, tag: &Tag) -> Option<(Known, Arc<Manifest>)> {
        let known = self.known_tag(pass.repository(), tag).await?;
        let manifest = self.cached_manifest(pass, &known.record.digest).await?;
        Some((known, manifest))
    }

    fn is_fresh(&self, known: &Known) -> bool {
        self.config.cache.offline || is_within(known.record.seen, self.config.cache.tag_ttl.0)
    }

    async fn revalidated(
        self: &Arc<Self>,
        pass: &Pass,
        tag: &Tag,
        cached: Option<Arc<Manifest>>,
    ) -> Result<(Arc<Manifest>, Outcome), Error> {
        let (owned, is_cached) = (tag.clone(), cached.is_some());
        let flight =
            self.look_up(pass, Reference::Tag(tag.clone()), |cache, pass| cache.refresh_tag(pass, owned, is_cached));
        // A pin that another replica set, or whose tag was evicted, is something to fall back on too.
        let pinned = self.pinned_manifest(pass, tag).await;
        let is_pinned = pinned.is_some();
        match (answer_in_time(pass, flight.clone(), is_cached || is_pinned).await, cached.or(pinned)) {
            (Ok(fresh), Some(cached)) if fresh.digest == cached.digest => Ok((fresh, Outcome::Revalidated)),
            (Ok(fresh), _) => Ok((fresh, Outcome::Miss)),
            (Err(error), Some(cached)) if error.is_outage() || is_pinned && error.is_absence() => {
                // The bucket may have known of a newer one, or of a removal.
                let newest = self.cached_tag(pass, tag).await.map(|(_, manifest)| manifest);
                match newest.or(is_pinned.then_some(cached)) {
                    Some(newest) => Ok((self.whole_or_pinned(pass, tag, newest).await, Outcome::Stale)),
                    None => Ok((answer_in_time(pass, flight, false).await?, Outcome::Miss)),
                }
            }
            (Err(error), _) => Err(error),
        }
    }

    async fn refresh_tag(self: Arc<Self>, pass: Pass, tag: Tag, is_cached: bool) -> Lookup {
        let mut is_bucket_slow = false;
        if is_cached {
            match timeout(BUCKET_PATIENCE, self.revalidated_by_another_replica(&pass, &tag)).await {
                Ok(Some(manifest)) => return Ok(manifest),
                answer => is_bucket_slow = answer.is_err(),
            }
        }
        let (repository, reference, seen) = (pass.repository(), Reference::Tag(tag.clone()), now_millis());
        let lookup = self.ask_for_tag(&pass, &tag, is_cached).await;
        if is_bucket_slow && lookup.as_ref().is_err_and(Error::is_outage) {
            self.revalidated_by_another_replica(&pass, &tag).await;
        }
        match &lookup {
            Ok(manifest) => {
                if let Err(error) =
                    self.set_tag(repository, &tag, TagRecord { digest: manifest.digest.clone(), seen }).await
                {
                    tracing::warn!("{repository}:{tag} will not outlast a restart: {error}");
                }
                self.follow(repository, &reference, &manifest.digest);
            }
            // One client's lack of access says nothing about the tag.
            Err(_) if matches!(pass.remote.identity, Identity::Client(_)) => {}
            Err(error) if error.is_absence() && self.pins.get(repository, &reference).is_none() => {
                if is_cached {
                    self.share_name(Key::tag(repository, &tag), seen, None::<Digest>).await;
                }
                self.forget_tag(repository, &tag).await;
            }
            Err(_) => {
                let key = (repository.clone(), tag);
                if let Some(known) = self.tags.0.peek(&key) {
                    self.tags.0.insert(key, Known { failed: Some(Instant::now()), ..known });
                }
            }
        }
        lookup
    }

    async fn revalidated_by_another_replica(&self, pass: &Pass, tag: &Tag) -> Option<Arc<Manifest>> {
        let ours = self.known_tag(pass.repository(), tag).await?;
        self.borrow_tag(pass, tag, Some(ours.record.seen)).await?;
        self.cached_tag(pass, tag).await.filter(|(known, _)| self.is_fresh(known)).map(|(_, manifest)| manifest)
    }

    /// A tag that is cached has probably not moved, and a `HEAD` finds that out without spending quota.
    async fn ask_for_tag(self: &Arc<Self>, pass: &Pass, tag: &Tag, is_cached: bool) -> Lookup {
        let reference = Reference::Tag(tag.clone());
        self.confirm(pass, &Subject::Manifest(reference.clone())).await?;
        let current: Option<Digest> = if is_cached { pass.remote.resolve(&reference).await? } else { None };
        if let Some(digest) = current
            && let Some(manifest) = self.cached_manifest(pass, &digest).await
        {
            return Ok(manifest);
        }
        self.fetch_manifest(pass, &reference).await
    }

    async fn known_tag(&self, repository: &Repository, tag: &Tag) -> Option<Known> {
        let key = (repository.clone(), tag.clone());
        if let Some(known) = self.tags.0.get(&key) {
            return Some(known);
        }
        let load = async {
            let (repository, tag) = key.clone();
            let record = self.try_on_disk("read a tag", move |store| store.tag(&repository, &tag)).await.flatten();
            record.map(|record| Known { record, failed: None }).ok_or(())
        };
        Box::pin(self.tags.0.get_or_insert_async(&key, load)).await.ok()
    }

    /// Every revalidation is shared, which spares the other replicas theirs.
    pub async fn set_tag(&self, repository: &Repository, tag: &Tag, record: TagRecord) -> Result<(), Error> {
        self.share_name(Key::tag(repository, tag), record.seen, Some(&record.digest)).await;
        self.keep_tag(repository, tag, record).await
    }

    pub(super) async fn keep_tag(&self, repository: &Repository, tag: &Tag, record: TagRecord) -> Result<(), Error> {
        let key = (repository.clone(), tag.clone());
        let known = self.tags.0.peek(&key).map(|known| known.record);
        if known.is_some_and(|known| known.seen > record.seen && known.seen <= now_millis()) {
            return Ok(());
        }
        self.tags.0.insert(key.clone(), Known { record: record.clone(), failed: None });
        // A tag that has not moved is not written again: after a restart it is merely revalidated.
        let written = self.on_disk(move |store| match store.tag(&key.0, &key.1)? {
            Some(stored) if stored.digest == record.digest => Ok(()),
            _ => store.set_tag(&key.0, &key.1, &record),
        });
        Ok(written.await?)
    }

    pub async fn forget_tag(&self, repository: &Repository, tag: &Tag) {
        let key = (repository.clone(), tag.clone());
        let (repository, tag) = key.clone();
        self.try_on_disk("remove a tag", move |store| store.remove_tag(&repository, &tag)).await;
        self.tags.0.remove(&key);
    }
}

/// Waits for a flight: to its end, or briefly if there is something to fall back on.
pub async fn answer_in_time<T: Clone>(
    pass: &Pass,
    flight: Result<Flight<Result<T, Error>>, Error>,
    has_fallback: bool,
) -> Result<T, Error> {
    let (flight, upstream) = (flight?, &pass.remote.upstream);
    if !has_fallback {
        return flight.answer().await.ok_or(Error::INTERRUPTED)?;
    }
    let was_silent = upstream.health.is_silent();
    // Counted from the flight's start, so that only the first request waits.
    let deadline = flight.started + if was_silent { PATIENCE_IN_SILENCE } else { PATIENCE };
    match timeout_at(deadline, flight.answer()).await {
        Ok(answer) => answer.ok_or(Error::INTERRUPTED)?,
        Err(_) => {
            if !was_silent {
                upstream.health.failed(&upstream.silence());
            }
            Err(upstream.silence().into())
        }
    }
}

/// Whether `millis` since 1970 is less than `age` ago. A time in the future is not trusted.
pub fn is_within(millis: u64, age: Duration) -> bool {
    now_millis().checked_sub(millis).is_some_and(|elapsed| u128::from(elapsed) < age.as_millis())
}
