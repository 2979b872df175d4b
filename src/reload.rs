//! A settings file that is read again when its content changes.

use std::path::PathBuf;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use tracing::{info, warn};

use crate::{
    oci::{Algorithm, Digest},
    text,
};

pub struct Watched {
    key: &'static str,
    path: PathBuf,
    /// A hash of the content last read, or `None` if the file could not be read.
    seen: Mutex<Option<Digest>>,
}

impl Watched {
    pub fn new(key: &'static str, path: PathBuf) -> Self {
        Self { key, path, seen: Mutex::new(None) }
    }

    /// The first read, which must work.
    pub fn load<T>(&self, parse: fn(&str) -> Result<T>) -> Result<T> {
        self.parse(self.read().0, parse)
    }

    /// `Some` only for content that is both new and good.
    pub fn reload<T>(&self, parse: fn(&str) -> Result<T>) -> Option<T> {
        let (text, true) = self.read() else { return None };
        self.parse(text, parse)
            .inspect(|_| info!("reloaded {} from {}", self.key, self.path.display()))
            .inspect_err(|error| warn!("{error:#}; keeping its last good content"))
            .ok()
    }

    /// Also tells whether the content differs from last time.
    fn read(&self) -> (std::io::Result<String>, bool) {
        let text = text::read(&self.path);
        let hash = text.as_ref().ok().map(|text| Digest::of(Algorithm::Sha256, text.as_bytes()));
        let changed = std::mem::replace(&mut *self.seen.lock(), hash.clone()) != hash;
        (text, changed)
    }

    fn parse<T>(&self, text: std::io::Result<String>, parse: fn(&str) -> Result<T>) -> Result<T> {
        let parsed = text.map_err(anyhow::Error::from).and_then(|text| parse(&text));
        parsed.with_context(|| format!("{}: cannot use {}", self.key, self.path.display()))
    }
}
