//! Writes what transfers deliver into one partial file, and tells its readers.

use std::{io, sync::Arc, time::Duration};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::{sync::watch, time::Instant};

use super::{fill::Progress, plan::Plan};
use crate::{
    store::{Ingest, Spans},
    task::{Budget, blocking},
    upstream::{self, Transfer},
};

static WRITE_BUFFERS: Budget = Budget::new(16 << 20, 16 << 10, 1 << 20);
/// How long bytes wait for company before they go to the disk, and so to clients.
const LINGER: Duration = Duration::from_millis(10);
/// Small enough that a shutdown need not wait for it.
const HASH_STEP: u64 = 32 << 20;

pub struct Job<'a> {
    pub progress: &'a watch::Sender<Progress>,
    pub ingest: Arc<Ingest>,
    pub size: u64,
}

pub enum Stop {
    Upstream(upstream::Error),
    Disk(io::Error),
}

/// Parts are not working, and this transfer may go on alone.
pub struct Setback {
    pub transfer: Transfer,
    /// `None` if the upstream merely ignores ranges.
    pub cause: Option<Stop>,
}

impl Job<'_> {
    /// Lets clients in. Returns what an earlier attempt left.
    pub async fn start_streaming(&self) -> Spans {
        let written = self.on_disk(Ingest::written).await;
        // An empty blob's reply is complete with its headers, so those wait for the verdict.
        if self.size > 0 {
            let (file, size) = (self.ingest.file(), self.size);
            self.progress.send_replace(Progress::Streaming { file, size, written: written.prefix() });
        }
        written
    }

    /// One connection's share of the plan.
    pub async fn work_through(&self, plan: &Mutex<Plan>, mut transfer: Transfer) -> Result<(), Box<Setback>> {
        let cause = loop {
            if let Err(error) = transfer.connect().await {
                break Some(Stop::Upstream(error));
            }
            if transfer.is_whole() {
                break None;
            }
            if let Err(stop) = self.pump(&mut transfer).await {
                break Some(stop);
            }
            let Some(part) = plan.lock().next() else { return Ok(()) };
            transfer = transfer.sibling(part);
        };
        Err(Box::new(Setback { transfer, cause }))
    }

    /// Fetches whatever is missing, in order, over one connection.
    pub async fn fill_gaps(&self, mut transfer: Transfer) -> Result<(), Stop> {
        loop {
            let written = self.on_disk(Ingest::written).await;
            self.publish(written.prefix());
            let Some(gap) = written.gaps(0..self.size).into_iter().next() else { return Ok(()) };
            transfer.retarget(gap);
            self.pump(&mut transfer).await?;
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
            self.write(offset, batch).await?;
        }
        Ok(())
    }

    pub async fn write(&self, offset: u64, chunks: Vec<Bytes>) -> Result<(), Stop> {
        self.publish(self.on_disk(move |ingest| ingest.write(offset, &chunks)).await.map_err(Stop::Disk)?);
        Ok(())
    }

    /// Follows the prefix on another thread, so that hashing and receiving overlap.
    pub async fn hash_behind(&self) -> Result<(), Stop> {
        let (mut progress, mut hashed) = (self.progress.subscribe(), 0);

        while hashed < self.size
            && let Ok(end) =
                progress.wait_for(|progress| progress.arrived() > hashed).await.map(|progress| progress.arrived())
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

    pub async fn on_disk<T: Send + 'static>(&self, work: impl FnOnce(&Ingest) -> T + Send + 'static) -> T {
        let ingest = self.ingest.clone();
        blocking(move || work(&ingest)).await
    }
}
