//! Moves one blob from its upstream into a partial file, and verifies it.

use std::{io, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::future::try_join_all;
use parking_lot::Mutex;
use tokio::{sync::watch, time::Instant};
use tracing::warn;

use super::{
    Cache, Error,
    fill::{Fill, Progress},
    plan::{FIRST_PART, Plan},
    relay::{Handover, mismatch},
};
use crate::{
    metrics::METRICS,
    oci::{Digest, Hasher},
    store::{Ingest, Spans},
    task::{Budget, blocking},
    upstream::{self, Transfer},
};

static WRITE_BUFFERS: Budget = Budget::new(16 << 20, 16 << 10, 1 << 20);
/// How long bytes wait for company before they go to the disk, and so to clients.
const LINGER: Duration = Duration::from_millis(10);
/// Small enough that a shutdown need not wait for it.
const HASH_STEP: u64 = 32 << 20;

pub struct Download<'a> {
    cache: &'a Cache,
    fill: &'a Fill,
    digest: &'a Digest,
    progress: &'a watch::Sender<Progress>,
    ingest: Option<Arc<Ingest>>,
}

/// The work on one partial file.
struct Job<'a> {
    progress: &'a watch::Sender<Progress>,
    ingest: Arc<Ingest>,
    size: u64,
}

enum Stop {
    Upstream(upstream::Error),
    Disk(io::Error),
    /// Parts are not working. This transfer goes on alone.
    OneConnection(Box<Transfer>),
}

impl<'a> Download<'a> {
    pub fn new(cache: &'a Cache, fill: &'a Fill, digest: &'a Digest, progress: &'a watch::Sender<Progress>) -> Self {
        Self { cache, fill, digest, progress, ingest: None }
    }

    /// Returns the final state.
    pub async fn run(&mut self) -> Progress {
        // The previous download may have ended between the client's look at the store and at the table.
        if self.cache.stored(self.digest).await.is_some() {
            return Progress::AlreadyStored;
        }
        self.fetch().await.unwrap_or_else(Progress::Failed)
    }

    /// The partial file, which must be dropped off the runtime's threads.
    pub fn into_ingest(self) -> Option<Arc<Ingest>> {
        self.ingest
    }

    async fn fetch(&mut self) -> Result<Progress, Error> {
        let listed = self.cache.read_ahead.listed_size(self.fill.leader.repository(), self.digest);
        let mut first = self.open(listed).await?;
        self.cache.prove(&self.fill.leader).await;
        let size = match first.size().or(listed) {
            Some(size) => Some(size),
            None => self.fill.leader.remote.blob_size(self.digest).await.ok().flatten(),
        };
        let Some(size) = size else { return self.fetch_unsized(first).await };
        first.set_size(size);
        let job = match self.begin(size).await {
            Ok(job) => job,
            Err(error) => return self.uncached(size, None, Some(first), error).await,
        };

        let written = job.on_disk(Ingest::written).await;
        // An empty blob's reply is complete with its headers, so those wait for the verdict.
        if size > 0 {
            self.progress.send_replace(Progress::Streaming {
                file: job.ingest.file(),
                size,
                written: written.prefix(),
            });
        }
        let transferred = tokio::try_join!(self.transfer(&job, first, written), job.hash_behind());
        self.conclude(job, transferred.map(drop)).await
    }

    /// The first request asks for a part only, so that further connections repeat nothing.
    async fn open(&self, listed_size: Option<u64>) -> Result<Transfer, upstream::Error> {
        let digest = self.digest.clone();
        let left = self.cache.on_disk(move |store| store.checkpoint(&digest)).await;
        let (from, to) = match left {
            // When nothing is missing, one byte still shows that this repository holds the blob.
            Some(left) => match left.written.gaps(0..left.size).first() {
                Some(gap) => (gap.start, Some(gap.end)),
                None => (left.size.saturating_sub(1), None),
            },
            None => (0, None),
        };
        let is_split =
            self.cache.config.egress.connections_per_blob > 1 && listed_size.is_none_or(|size| size > 2 * FIRST_PART);
        let to = if is_split { Some(to.unwrap_or(u64::MAX).min(from + FIRST_PART)) } else { to };
        Transfer::open(self.fill.leader.remote.clone(), self.digest.clone(), from, to, &self.fill.trouble).await
    }

    async fn begin(&mut self, size: u64) -> io::Result<Job<'a>> {
        let digest = self.digest.clone();
        let ingest = Arc::new(self.cache.on_disk(move |store| store.ingest(&digest, size)).await?);
        self.ingest = Some(ingest.clone());
        Ok(Job { progress: self.progress, ingest, size })
    }

    async fn transfer(&self, job: &Job<'_>, first: Transfer, written: Spans) -> Result<(), Stop> {
        let mut alone = match first.is_whole() {
            true => first,
            false => match self.transfer_parts(job, first, written).await {
                Err(Stop::OneConnection(transfer)) => *transfer,
                done => return done,
            },
        };
        let prefix = job.on_disk(Ingest::written).await.prefix();
        job.publish(prefix);
        alone.take_over_from(prefix);
        job.pump(&mut alone).await
    }

    async fn transfer_parts(&self, job: &Job<'_>, first: Transfer, mut assigned: Spans) -> Result<(), Stop> {
        assigned.insert(first.span());
        let connections = self.cache.config.egress.connections_per_blob;
        let plan = Mutex::new(Plan::new(assigned.gaps(0..job.size), connections));
        let (mut transfers, mut permits) = (vec![first], Vec::new());
        while transfers.len() < connections
            && let Ok(permit) = self.cache.fills.extra_connections.try_acquire()
            && let Some(part) = plan.lock().next()
        {
            transfers.push(transfers[0].sibling(part));
            permits.push(permit);
        }
        let is_alone = transfers.len() == 1;
        try_join_all(transfers.into_iter().map(|transfer| job.work_through(&plan, transfer, is_alone))).await.map(drop)
    }

    /// For a blob of which nobody tells the size. Clients wait for its end, since a reply needs a length.
    async fn fetch_unsized(&mut self, mut transfer: Transfer) -> Result<Progress, Error> {
        const GROWTH: u64 = 4 << 20;
        transfer.take_over_from(0);
        let (mut job, mut size) = (self.begin(0).await, 0);
        while let Some(chunk) = transfer.next().await? {
            let offset = size;
            size += chunk.len() as u64;
            if let Ok(open) = &mut job {
                let grown = (size > open.size).then(|| size + GROWTH);
                open.size = grown.unwrap_or(open.size);
                let write = move |ingest: &Ingest| {
                    grown.map_or(Ok(()), |size| ingest.resize(size))?;
                    ingest.write(offset, &[chunk])
                };
                job = open.on_disk(write).await.and(job);
            }
        }
        match job {
            Ok(job) => {
                let resized = job.on_disk(move |ingest| ingest.resize(size)).await;
                self.conclude(Job { size, ..job }, resized.map_err(Stop::Disk)).await
            }
            Err(error) => self.uncached(size, None, None, error).await,
        }
    }

    async fn conclude(&self, job: Job<'_>, transferred: Result<(), Stop>) -> Result<Progress, Error> {
        let hashed = match transferred {
            Ok(()) => job.on_disk(Ingest::digest).await,
            Err(Stop::Disk(error)) => Err(error),
            Err(Stop::Upstream(error)) => return Err(error.into()),
            Err(Stop::OneConnection(_)) => return Err(Error::INTERRUPTED),
        };
        match hashed {
            Ok(actual) if actual == *self.digest => Ok(Progress::Verified { file: job.ingest.file(), size: job.size }),
            Ok(actual) => Err(mismatch(&self.fill.leader.remote, self.digest, &actual)),
            Err(error) => self.uncached(job.size, Some(job), None, error).await,
        }
    }

    /// Leaves the clients to fetch what is not on disk. They may have sent the prefix, so its hash goes with it.
    async fn uncached(
        &self,
        size: u64,
        job: Option<Job<'_>>,
        first: Option<Transfer>,
        reason: io::Error,
    ) -> Result<Progress, Error> {
        METRICS.uncached_blobs.inc();
        warn!("serving {} without storing it: {reason}", self.digest);
        if let Some(ingest) = self.ingest.clone() {
            blocking(move || ingest.abort()).await;
        }
        let (prefix, hasher) = match job {
            None => (None, Hasher::new(self.digest.algorithm())),
            Some(job) => {
                let length = job.on_disk(Ingest::written).await.prefix();
                (Some((job.ingest.file(), length)), job.on_disk(move |ingest| ingest.hash_to(length)).await?)
            }
        };
        // With nothing left to fetch, no relay would come to a verdict before the reply is complete.
        if prefix.as_ref().map_or(0, |(_, length)| *length) == size && hasher.clone().finish() != *self.digest {
            return Err(mismatch(&self.fill.leader.remote, self.digest, &hasher.finish()));
        }
        Ok(Progress::Uncached(Arc::new(Handover {
            size,
            prefix,
            hasher,
            reason: reason.to_string(),
            first: Mutex::new(first),
        })))
    }
}

impl Job<'_> {
    async fn work_through(&self, plan: &Mutex<Plan>, mut transfer: Transfer, is_alone: bool) -> Result<(), Stop> {
        loop {
            let connected = transfer.connect().await.map_err(Stop::Upstream);
            if transfer.is_whole() {
                return Err(Stop::OneConnection(Box::new(transfer)));
            }
            match async {
                connected?;
                self.pump(&mut transfer).await
            }
            .await
            {
                // A proxy may limit connections for each client.
                Err(Stop::Upstream(_)) if !is_alone => return Err(Stop::OneConnection(Box::new(transfer))),
                pumped => pumped?,
            }
            let Some(part) = plan.lock().next() else { return Ok(()) };
            transfer = transfer.sibling(part);
        }
    }

    async fn pump(&self, transfer: &mut Transfer) -> Result<(), Stop> {
        let share = WRITE_BUFFERS.join();
        while let Some(chunk) = transfer.next().await.map_err(Stop::Upstream)? {
            let (offset, deadline) = (transfer.span().start - chunk.len() as u64, Instant::now() + LINGER);
            let mut batch: Vec<Bytes> = vec![chunk];
            while transfer.span().start - offset < share.bytes() as u64
                && let Some(chunk) = transfer.next_by(deadline).await
            {
                batch.push(chunk);
            }
            self.publish(self.on_disk(move |ingest| ingest.write(offset, &batch)).await.map_err(Stop::Disk)?);
        }
        Ok(())
    }

    /// Follows the prefix on another thread, so that hashing and receiving overlap.
    async fn hash_behind(&self) -> Result<(), Stop> {
        let (mut progress, mut hashed) = (self.progress.subscribe(), 0);
        let written =
            |progress: &Progress| if let Progress::Streaming { written, .. } = progress { *written } else { 0 };
        while hashed < self.size
            && let Ok(end) =
                progress.wait_for(|progress| written(progress) > hashed).await.map(|progress| written(&progress))
        {
            hashed = end.min(hashed + HASH_STEP);
            self.on_disk(move |ingest| ingest.hash_to(hashed)).await.map_err(Stop::Disk)?;
        }
        Ok(())
    }

    fn publish(&self, prefix: u64) {
        self.progress.send_if_modified(|progress| match progress {
            Progress::Streaming { written, .. } if *written < prefix => {
                *written = prefix;
                true
            }
            _ => false,
        });
    }

    async fn on_disk<T: Send + 'static>(&self, work: impl FnOnce(&Ingest) -> T + Send + 'static) -> T {
        let ingest = self.ingest.clone();
        blocking(move || work(&ingest)).await
    }
}
