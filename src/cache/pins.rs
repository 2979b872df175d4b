//! Pinned images: held by leases, and moved along with their tags once the new content is whole.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use tracing::{info, warn};

use super::{Cache, Error, Image, Pass, gather::Tally};
use crate::{
    bucket::{Key, SharedPin},
    metrics::METRICS,
    oci::{Digest, Manifest, Reference, Repository, Tag},
    store::{Lease, Pin, Store, charge, now_millis},
    task::Flights,
    text,
};

/// After a failure to fetch a moved tag's content.
const REST: Duration = Duration::from_secs(30);

type Pinned = (Repository, Reference);

pub struct Pins {
    held: Mutex<HashMap<Pinned, Held>>,
    /// Keeps memory and disk in the same order, and two pins from counting on the same room.
    changing: tokio::sync::Mutex<()>,
    following: Flights<Pinned, ()>,
}

struct Held {
    pin: Arc<Pin>,
    _leases: Vec<Lease>,
}

impl Pins {
    /// Blocks on the disk.
    pub fn load(store: &Store) -> std::io::Result<Self> {
        let pins =
            Self { held: Mutex::default(), changing: Default::default(), following: Flights::new(16, Duration::MAX) };
        store.pins()?.into_iter().for_each(|pin| pins.hold(store, pin));
        pins.report_size();
        Ok(pins)
    }

    pub fn get(&self, repository: &Repository, reference: &Reference) -> Option<Arc<Pin>> {
        self.held.lock().get(&(repository.clone(), reference.clone())).map(|held| held.pin.clone())
    }

    pub fn all(&self) -> Vec<Arc<Pin>> {
        self.held.lock().values().map(|held| held.pin.clone()).collect()
    }

    /// What the pinned images and `more` take together, counting shared blobs once.
    pub fn charge_with(&self, more: &BTreeMap<Digest, u64>) -> u64 {
        let pins = self.all();
        let content: HashMap<_, _> = pins.iter().flat_map(|pin| &pin.content).chain(more).collect();
        content.into_values().map(|size| charge(*size)).fold(0, u64::saturating_add)
    }

    fn hold(&self, store: &Store, pin: Pin) {
        let key = (pin.repository.clone(), pin.reference.clone());
        let held = Held { _leases: pin.content.keys().map(|digest| store.lease(digest)).collect(), pin: Arc::new(pin) };
        self.held.lock().insert(key, held);
    }

    fn report_size(&self) {
        METRICS.pinned_size.set(self.charge_with(&BTreeMap::new()) as i64);
    }
}

impl Cache {
    /// Refuses content that cannot fit beside what is pinned.
    pub fn check_room(&self, content: &BTreeMap<Digest, u64>) -> Result<(), Error> {
        let (needed, cap) = (self.pins.charge_with(content), self.store.max_size());
        if needed <= cap {
            return Ok(());
        }
        let (needed, cap) = (text::size(needed), text::size(cap));
        Err(Error::Unfit(format!("together with the pinned images it takes {needed}, and cache.max_size is {cap}")))
    }

    /// Replaces any earlier pin of the same name, whose content is released only then.
    pub async fn pin(&self, pin: Pin) -> Result<(), Error> {
        let _turn = self.pins.changing.lock().await;
        self.store_pin(pin).await
    }

    /// Returns whether it was pinned.
    pub async fn unpin(&self, repository: &Repository, reference: &Reference) -> Result<bool, Error> {
        let _turn = self.pins.changing.lock().await;
        let was_pinned = self.release_pin(repository, reference).await?;
        if was_pinned {
            self.share_pin(repository, reference, None).await;
        }
        Ok(was_pinned)
    }

    pub(super) async fn share_pin(&self, repository: &Repository, reference: &Reference, pin: Option<&Pin>) {
        let shared = SharedPin { repository: repository.clone(), reference: reference.clone(), pin: pin.cloned() };
        self.share_name(Key::pin(repository, reference), pin.map_or_else(now_millis, |pin| pin.seen), Some(shared))
            .await;
    }

    /// Follows another replica's pin or unpin, if that is newer than ours. The content comes when it is pulled.
    pub(super) async fn adopt_pin(&self, SharedPin { repository, reference, pin }: SharedPin, seen: u64) {
        let _turn = self.pins.changing.lock().await;
        let adopted = match (self.pins.get(&repository, &reference), pin) {
            (Some(ours), _) if ours.seen >= seen => Ok(()),
            (_, Some(pin)) => self.keep_pin(pin).await,
            (_, None) => self.release_pin(&repository, &reference).await.map(drop),
        };
        if let Err(error) = adopted {
            warn!("cannot follow the bucket's pin of {}: {error}", Image::new(&repository, reference));
        }
    }

    async fn release_pin(&self, repository: &Repository, reference: &Reference) -> Result<bool, Error> {
        let key = (repository.clone(), reference.clone());
        let (repository, reference) = key.clone();
        self.on_disk(move |store| store.remove_pin(&repository, &reference)).await?;
        let was_pinned = self.pins.held.lock().remove(&key).is_some();
        self.pins.report_size();
        Ok(was_pinned)
    }

    /// What a pinned tag falls back on: the last image that was whole.
    pub(super) async fn pinned_manifest(&self, pass: &Pass, tag: &Tag) -> Option<Arc<Manifest>> {
        let pin = self.pins.get(pass.repository(), &Reference::Tag(tag.clone()))?;
        self.cached_manifest(pass, &pin.digest).await
    }

    /// Moves a tag's pin to `current` in the background, or fetches what the pin has lost.
    pub(super) fn follow(self: &Arc<Self>, repository: &Repository, reference: &Reference, current: &Digest) {
        let Some(pin) = self.pins.get(repository, reference) else { return };
        if pin.digest == *current && pin.content.keys().all(|digest| self.store.contains(digest)) {
            return;
        }
        let cache = self.clone();
        self.pins.following.join((repository.clone(), reference.clone()), || async move {
            let image = Image::new(&pin.repository, pin.reference.clone());
            match cache.stopping.run_until_cancelled(cache.repin(&image, &pin)).await {
                Some(Ok(digest)) => info!("the pin of {image} holds {digest}"),
                Some(Err(error)) => {
                    warn!("the pin of {image} stays with {}: {error}", pin.digest);
                    tokio::time::sleep(REST).await;
                }
                None => {}
            }
        });
    }

    async fn repin(self: &Arc<Self>, image: &Image, old: &Pin) -> Result<Digest, Error> {
        let gathered = self.gather(image, &old.scope, &Tally::default()).await?;
        let digest = gathered.pin.digest.clone();
        let _turn = self.pins.changing.lock().await;
        // It may have been unpinned or pinned anew meanwhile.
        if self.pins.get(&old.repository, &old.reference).is_some_and(|current| *current == *old) {
            // Barely newer, so that it does not undo an unpin that another replica has yet to share.
            self.store_pin(Pin { seen: old.seen + 1, ..gathered.pin }).await?;
        }
        Ok(digest)
    }

    async fn store_pin(&self, pin: Pin) -> Result<(), Error> {
        self.keep_pin(pin.clone()).await?;
        self.share_pin(&pin.repository, &pin.reference, Some(&pin)).await;
        Ok(())
    }

    async fn keep_pin(&self, pin: Pin) -> Result<(), Error> {
        self.check_room(&pin.content)?;
        let pin = self.on_disk(move |store| store.set_pin(&pin).map(|()| pin)).await?;
        self.pins.hold(&self.store, pin);
        self.pins.report_size();
        Ok(())
    }
}
