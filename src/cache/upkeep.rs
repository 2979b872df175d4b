//! The chores between requests, and a tidy end.

use std::{sync::Arc, time::Duration};

use super::Cache;
use crate::task::blocking;

const TICK: Duration = Duration::from_secs(2);
const LAST_UPLOADS: Duration = Duration::from_secs(3);
const TICKS_PER_FLUSH: u64 = 5;
const TICKS_PER_SWEEP: u64 = 1800;

impl Cache {
    pub fn start_upkeep(self: &Arc<Self>) {
        self.start_sharing();
        let cache = self.clone();
        self.tasks.spawn(async move {
            for tick in 0.. {
                cache.tidy(tick).await;
                if cache.stopping.run_until_cancelled(tokio::time::sleep(TICK)).await.is_none() {
                    break;
                }
            }
        });
    }

    /// Suspends downloads so that they can be resumed, and waits for verified ones to be stored.
    pub async fn close(&self) {
        self.stopping.cancel();
        self.tasks.close();
        self.tasks.wait().await;
        self.on_disk(|store| store.flush()).await;
        // What is left stays in the outbox for the next start, but a replica's disk may not come back.
        if self.bucket().is_some_and(|bucket| bucket.health.is_readable()) {
            drop(tokio::time::timeout(LAST_UPLOADS, self.flush_outbox()).await);
        }
    }

    async fn tidy(&self, tick: u64) {
        let keychain = self.gate.keychain.clone();
        blocking(move || keychain.refresh()).await;
        self.on_disk(|store| store.trim()).await;
        if tick.is_multiple_of(TICKS_PER_FLUSH) {
            self.on_disk(|store| store.flush()).await;
        }
        if tick % TICKS_PER_SWEEP == TICKS_PER_SWEEP - 1 {
            self.try_on_disk("remove unused tags", |store| store.sweep_names()).await;
        }
    }
}
