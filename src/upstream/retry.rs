//! When to try again, and when to leave an upstream alone.

use std::time::Duration;

use hyper::Method;
use quick_cache::sync::Cache;
use tokio::time::{Instant, sleep};

use super::{Error, Fingerprint};

const FIRST_DELAY: Duration = Duration::from_millis(100);
const LONGEST_DELAY: Duration = Duration::from_secs(5);
const LONGEST_HOLD: Duration = Duration::from_secs(10);

/// Counts failures in a row, and waits longer after each.
#[derive(Clone)]
pub struct Backoff {
    failures: u32,
    retries: u32,
    longest_retry_after: Duration,
    /// Also retries what looks permanent.
    stubborn: bool,
}

/// Requests that an upstream asked us not to repeat yet. containerd repeats a 429 five times without pause.
pub struct Holds(Cache<HoldKey, (Instant, Error)>);

pub type HoldKey = (Method, String, Fingerprint);

impl Backoff {
    /// For when there is something else to fall back on.
    pub const NONE: Self = Self { failures: 0, retries: 0, longest_retry_after: Duration::ZERO, stubborn: false };
    /// For when a client is waiting for headers.
    pub const BRIEF: Self = Self { retries: 2, longest_retry_after: Duration::from_secs(5), ..Self::NONE };
    /// For a download under way. It worked a moment ago, and giving up breaks every client's stream.
    pub const STUBBORN: Self =
        Self { failures: 0, retries: 10, longest_retry_after: Duration::from_secs(60), stubborn: true };

    /// Waits until the next try, or hands the error back if there is to be none.
    pub async fn wait(&mut self, error: Error) -> Result<(), Error> {
        let asked = match error {
            Error::Busy { retry_after, .. } => retry_after.unwrap_or_default(),
            _ => Duration::ZERO,
        };
        let may_pass = self.stubborn || error.failure().is_some_and(|failure| failure.transient);
        if !may_pass || self.failures >= self.retries || asked > self.longest_retry_after {
            return Err(error);
        }
        tracing::debug!("trying again: {error}");
        let delay = (FIRST_DELAY * (1 << self.failures)).min(LONGEST_DELAY);
        // Silence has used up more of the clients' patience than a quick refusal.
        self.failures += if self.stubborn && error.timed_out() { 3 } else { 1 };
        sleep(asked + delay.mul_f32(0.5 + fastrand::f32())).await;
        Ok(())
    }
}

impl Holds {
    pub fn new() -> Self {
        Self(Cache::new(1024))
    }

    pub fn check(&self, key: &HoldKey) -> Result<(), Error> {
        match self.0.get(key) {
            Some((until, error)) if Instant::now() < until => Err(error),
            _ => Ok(()),
        }
    }

    pub fn note(&self, key: HoldKey, error: &Error) {
        if let Error::Busy { retry_after: Some(wait), .. } = error {
            self.0.insert(key, (Instant::now() + LONGEST_HOLD.min(*wait), error.clone()));
        }
    }
}
