//! Small tools for running work on and off the runtime.

use std::{
    collections::HashMap,
    hash::Hash,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{sync::watch, time::Instant};

/// Runs `work` where it may block. It runs to its end even if the caller is dropped.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await.map_err(|error| error.try_into_panic()) {
        Ok(value) => value,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The runtime is shutting down, and is about to drop the caller too.
        Err(Err(_)) => std::future::pending().await,
    }
}

/// Lets everyone who asks the same question at once share one answer.
pub struct Flights<K, V> {
    running: Arc<Mutex<HashMap<K, Flight<V>>>>,
    capacity: usize,
    /// After this long a flight may be stuck, so a newcomer starts another.
    joinable_for: Duration,
}

/// An answer on its way. The work goes on even if everyone stops waiting.
#[derive(Clone)]
pub struct Flight<V> {
    pub started: Instant,
    answer: watch::Receiver<Option<V>>,
}

impl<K, V> Flights<K, V>
where
    K: Clone + Eq + Hash + Send + 'static,
    V: Clone + Send + Sync + 'static,
{
    pub fn new(capacity: usize, joinable_for: Duration) -> Self {
        Self { running: Arc::default(), capacity, joinable_for }
    }

    /// Joins the flight for `key`, or starts one. `None` when there are too many.
    pub fn join<F>(&self, key: K, start: impl FnOnce() -> F) -> Option<Flight<V>>
    where
        F: Future<Output = V> + Send + 'static,
    {
        let (sender, answer) = watch::channel(None);
        let flight = Flight { started: Instant::now(), answer };
        {
            let mut running = self.running.lock();
            match running.get(&key) {
                Some(known) if known.started.elapsed() < self.joinable_for => return Some(known.clone()),
                None if running.len() >= self.capacity => return None,
                _ => running.insert(key.clone(), flight.clone()),
            };
        }
        let landing = Landing { running: self.running.clone(), key, answer: flight.answer.clone() };
        let work = start();
        tokio::spawn(async move {
            let value = work.await;
            // Whoever hears this answer and asks again must get a new one.
            drop(landing);
            sender.send_replace(Some(value));
        });
        Some(flight)
    }
}

impl<V: Clone> Flight<V> {
    /// `None` if the work died.
    pub async fn answer(mut self) -> Option<V> {
        self.answer.wait_for(Option::is_some).await.ok()?.clone()
    }
}

/// Takes a flight off the table however its task ends.
struct Landing<K: Eq + Hash, V> {
    running: Arc<Mutex<HashMap<K, Flight<V>>>>,
    key: K,
    answer: watch::Receiver<Option<V>>,
}

impl<K: Eq + Hash, V> Drop for Landing<K, V> {
    fn drop(&mut self) {
        let mut running = self.running.lock();
        if running.get(&self.key).is_some_and(|flight| flight.answer.same_channel(&self.answer)) {
            running.remove(&self.key);
        }
    }
}

/// Memory that its users share evenly: large buffers for a few, small ones for a crowd.
pub struct Budget {
    total: usize,
    smallest: usize,
    largest: usize,
    users: AtomicUsize,
}

/// A place among a [`Budget`]'s users.
pub struct Share(&'static Budget);

impl Budget {
    pub const fn new(total: usize, smallest: usize, largest: usize) -> Self {
        Self { total, smallest, largest, users: AtomicUsize::new(0) }
    }

    pub fn join(&'static self) -> Share {
        self.users.fetch_add(1, Relaxed);
        Share(self)
    }
}

impl Share {
    /// The buffer size to use now: a power of two, so that buffers can be reused.
    pub fn bytes(&self) -> usize {
        let Budget { total, smallest, largest, users } = self.0;
        1 << (total / users.load(Relaxed)).clamp(*smallest, *largest).ilog2()
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.0.users.fetch_sub(1, Relaxed);
    }
}
