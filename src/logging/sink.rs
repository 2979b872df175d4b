//! A bounded buffer in front of stderr.
//!
//! Lines leave in batches, because waking a thread for each costs more than serving a manifest.

use std::{io, io::Write, thread, time::Duration};

use parking_lot::{Condvar, Mutex};

use crate::metrics::METRICS;

const CAPACITY: usize = 4 << 20;
const GATHER: Duration = Duration::from_millis(20);

static QUEUE: Mutex<Queue> = Mutex::new(Queue { lines: Vec::new(), writing: false });
static FILLED: Condvar = Condvar::new();
static DRAINED: Condvar = Condvar::new();

struct Queue {
    lines: Vec<u8>,
    writing: bool,
}

pub struct Sink;

pub fn start() -> fn() -> Sink {
    thread::spawn(drain);
    || Sink
}

/// Waits for queued lines to be written, but not for a stderr that nobody reads.
pub fn flush() {
    let is_busy = |queue: &mut Queue| queue.writing || !queue.lines.is_empty();
    DRAINED.wait_while_for(&mut QUEUE.lock(), is_busy, Duration::from_secs(2));
}

impl Write for Sink {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let mut queue = QUEUE.lock();
        if queue.lines.len() + line.len() > CAPACITY {
            METRICS.dropped_log_lines.inc();
        } else {
            queue.lines.extend_from_slice(line);
            FILLED.notify_one();
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn drain() {
    let mut batch = Vec::new();
    loop {
        {
            let mut queue = QUEUE.lock();
            queue.writing = false;
            DRAINED.notify_all();
            FILLED.wait_while(&mut queue, |queue| queue.lines.is_empty());
            queue.writing = true;
            std::mem::swap(&mut queue.lines, &mut batch);
        }
        // There is nowhere to report that stderr is gone.
        let _ = io::stderr().write_all(&batch);
        batch.clear();
        thread::sleep(GATHER);
    }
}
