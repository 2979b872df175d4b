//! Tells the bucket what this replica has learned, in the background and by way of the outbox.

use std::{
    collections::HashMap,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};
use tokio::{
    sync::{Mutex, Notify},
    time::{Instant, sleep, timeout},
};

use super::Cache;
use crate::{
    bucket::{Activity, Bucket, Dated, Error, Holder, Key, SharedPin},
    metrics::METRICS,
    oci::Digest,
    store::{Lane, now_millis},
};

const NOTES_AT_ONCE: usize = 3;
/// Beyond this, a long outage of the bucket leaves the rest to the daily refresh.
const MAX_NOTES: usize = 100_000;
const RETRY_EVERY: Duration = Duration::from_secs(2);
const SYNC_EVERY: Duration = Duration::from_secs(5);
/// Lets a burst of notes about one subject become one request.
const GATHER: Duration = Duration::from_millis(50);
const REFRESH_EVERY: u64 = 24 * 60 * 60 * 1000;

pub struct Sharing {
    pub bucket: Bucket,
    lanes: [LaneState; 2],
    /// The bucket's pins as last read.
    pin_versions: Mutex<HashMap<Key, String>>,
}

#[derive(Default)]
struct LaneState {
    posted: Notify,
    waiting: AtomicUsize,
    sending: Mutex<()>,
}

#[derive(Serialize, Deserialize)]
enum Note {
    Name(Key, Dated<serde_json::Value>),
    Blob(Digest),
}

impl Sharing {
    pub fn new(bucket: Bucket) -> Self {
        Self { bucket, lanes: Default::default(), pin_versions: Mutex::default() }
    }

    fn report_waiting(&self) {
        let waiting: usize = self.lanes.iter().map(|lane| lane.waiting.load(Relaxed)).sum();
        METRICS.bucket_pending.with_label_values::<&str>(&[]).set(waiting as i64);
    }
}

impl Cache {
    pub fn bucket(&self) -> Option<&Bucket> {
        self.sharing.as_ref().map(|sharing| &sharing.bucket)
    }

    /// `None` says that the name was removed.
    pub(super) async fn share_name(&self, key: Key, seen: u64, value: Option<impl Serialize>) {
        if self.sharing.is_some() {
            let value = value.and_then(|value| serde_json::to_value(value).ok());
            self.post(Lane::Names, key.to_string(), Note::Name(key, Dated { seen, value })).await;
        }
    }

    /// May come before the blob's commit, so that no crash falls between the two.
    pub async fn share_blob(&self, digest: &Digest) {
        if self.sharing.is_some() {
            let is_manifest = self.store.entry(digest).is_some_and(|entry| entry.is_manifest);
            self.post(
                if is_manifest { Lane::Names } else { Lane::Blobs },
                digest.to_string(),
                Note::Blob(digest.clone()),
            )
            .await;
        }
    }

    pub(super) fn start_sharing(self: &Arc<Self>) {
        for lane in [Lane::Names, Lane::Blobs].into_iter().filter(|_| self.sharing.is_some()) {
            let cache = self.clone();
            tokio::spawn(async move { cache.stopping.run_until_cancelled(cache.keep_sharing(lane)).await });
        }
    }

    /// Sends all that is waiting now.
    pub async fn flush_outbox(&self) -> Result<(), Error> {
        let Some(sharing) = &self.sharing else { return Ok(()) };
        sharing.bucket.check().await?;
        self.send_all(sharing, Lane::Names).await?;
        self.send_all(sharing, Lane::Blobs).await
    }

    /// Takes over the pins that other replicas have set or removed.
    pub async fn sync_pins(&self) -> Result<(), Error> {
        let Some(Sharing { bucket, pin_versions, .. }) = &self.sharing else { return Ok(()) };
        let mut known = pin_versions.lock().await;
        let listed: HashMap<_, _> = bucket.pin_versions().await?.into_iter().collect();
        for (key, _) in listed.iter().filter(|(key, version)| known.get(key) != Some(version)) {
            if let Some(Dated { seen, value: Some(shared) }) = bucket.read_name::<SharedPin>(key).await? {
                self.adopt_pin(shared, seen).await;
            }
        }
        *known = listed;
        Ok(())
    }

    async fn post(&self, lane: Lane, subject: String, note: Note) {
        let Some(sharing) = &self.sharing else { return };
        let state = &sharing.lanes[lane as usize];
        if state.waiting.fetch_add(1, Relaxed) < MAX_NOTES {
            self.try_on_disk("note something for the bucket", move |store| store.post(lane, &subject, &note)).await;
        }
        sharing.report_waiting();
        state.posted.notify_one();
    }

    async fn keep_sharing(&self, lane: Lane) -> Option<()> {
        let sharing = self.sharing.as_ref()?;
        let (health, mut synced) = (&sharing.bucket.health, None::<Instant>);
        loop {
            let is_due = synced.is_none_or(|at| at.elapsed() >= SYNC_EVERY);
            if is_due || !health.is_readable() {
                health.note(Activity::Reading, &sharing.bucket.check().await);
            }
            let mut result = Ok(());
            if health.is_readable() {
                result = self.send_all(sharing, lane).await;
                if is_due && lane == Lane::Names {
                    result = result.and(self.sync_pins().await);
                    self.refresh_bucket(&sharing.bucket).await;
                }
                health.note(if lane == Lane::Names { Activity::SharingNames } else { Activity::SharingBlobs }, &result);
                synced = if is_due { Some(Instant::now()) } else { synced };
            } else {
                drop(self.waiting_notes(sharing, lane).await);
            }
            if result.is_ok() && health.is_readable() {
                drop(timeout(RETRY_EVERY, sharing.lanes[lane as usize].posted.notified()).await);
                sleep(GATHER).await;
            } else {
                sleep(RETRY_EVERY).await;
            }
        }
    }

    async fn waiting_notes(&self, sharing: &Sharing, lane: Lane) -> Result<Vec<PathBuf>, Error> {
        let notes = self.on_disk(move |store| store.notes(lane)).await.map_err(Error::other)?;
        sharing.lanes[lane as usize].waiting.store(notes.len(), Relaxed);
        sharing.report_waiting();
        Ok(notes)
    }

    async fn send_all(&self, sharing: &Sharing, lane: Lane) -> Result<(), Error> {
        let _turn = sharing.lanes[lane as usize].sending.lock().await;
        let mut notes = self.waiting_notes(sharing, lane).await?;
        if notes.is_empty() {
            return Ok(());
        }
        // So that one note which always fails does not always come before the same others.
        fastrand::shuffle(&mut notes);
        let send = |path| self.send(&sharing.bucket, path);
        let sent = stream::iter(notes).map(Ok).try_for_each_concurrent(NOTES_AT_ONCE, send).await;
        sent.and(self.waiting_notes(sharing, lane).await.map(drop))
    }

    async fn send(&self, bucket: &Bucket, path: PathBuf) -> Result<(), Error> {
        let taken = path.clone();
        match self.on_disk(move |store| store.take_note(&taken)).await.map_err(Error::other)? {
            Some(Note::Name(key, dated)) => bucket.set_name(&key, &dated).await?,
            Some(Note::Blob(digest)) => self.send_blob(bucket, &digest).await?,
            None => {}
        }
        self.on_disk(move |store| store.finish_note(&path)).await.map_err(Error::other)
    }

    /// One that has been evicted meanwhile is simply not shared.
    async fn send_blob(&self, bucket: &Bucket, digest: &Digest) -> Result<(), Error> {
        self.await_commit(digest).await;
        let Some(stored) = self.stored(digest).await else { return Ok(()) };
        let mut holders = Vec::new();
        for repository in &stored.record.holders {
            holders.push(Holder { repository: repository.clone(), private: !self.is_public(repository).await });
        }
        if holders.is_empty() {
            return Ok(());
        }
        bucket.share(digest, stored.file, stored.record.size, stored.record.media_type.as_deref(), &holders).await
    }

    /// Once a day, vouches for what has been used since, or `trim` would take it for unused: hits never
    /// touch the bucket. A bucket that is new to this directory is told of everything.
    async fn refresh_bucket(&self, bucket: &Bucket) -> Option<()> {
        let (name, now) = (bucket.url.to_string(), now_millis());
        let asked = name.clone();
        let since = self.try_on_disk("read the outbox", move |store| store.refreshed(&asked)).await?.unwrap_or(0);
        if now.abs_diff(since) < REFRESH_EVERY {
            return None;
        }
        for (digest, _) in self.store.entries().into_iter().filter(|(_, entry)| entry.used / 1000 >= since) {
            self.share_blob(&digest).await;
        }
        for repository in self.try_on_disk("list the repositories", |store| store.repositories()).await? {
            if let Some(visibility) = self.visibility(&repository).await {
                self.share_name(Key::visibility(&repository), visibility.seen, Some(visibility)).await;
            }
            let listed = repository.clone();
            for (tag, record) in self.try_on_disk("list the tags", move |store| store.tags(&listed)).await? {
                if self.store.entry(&record.digest).is_some_and(|entry| entry.used / 1000 >= since) {
                    self.share_name(Key::tag(&repository, &tag), record.seen, Some(record.digest)).await;
                }
            }
        }
        for pin in self.pins.all() {
            self.share_pin(&pin.repository, &pin.reference, Some(&pin)).await;
        }
        self.try_on_disk("write to the outbox", move |store| store.set_refreshed(&name, now)).await
    }
}
