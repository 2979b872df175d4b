//! The small file beside each blob: its size, its media type, and the repositories that hold it.

use std::io;

use serde::{Deserialize, Serialize};

use super::{Store, layout};
use crate::oci::{Digest, Repository};

/// Beyond this the oldest holder is forgotten, which costs it one check with the upstream.
const MAX_HOLDERS: usize = 1024;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub size: u64,
    /// Set for manifests.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub media_type: Option<String>,
    pub holders: Vec<Repository>,
}

impl Record {
    pub fn is_held_by(&self, repository: &Repository) -> bool {
        self.holders.contains(repository)
    }

    /// Adds what `other` knows.
    pub fn absorb(&mut self, other: Self) {
        self.media_type = self.media_type.take().or(other.media_type);
        for holder in other.holders {
            if !self.is_held_by(&holder) {
                self.holders.push(holder);
            }
        }
        self.holders.drain(..self.holders.len().saturating_sub(MAX_HOLDERS));
    }
}

impl Store {
    pub fn record(&self, digest: &Digest) -> io::Result<Option<Record>> {
        layout::read_json(&self.layout.record(digest))
    }

    /// Notes that `holder` holds a stored blob, and its media type if it is a manifest there.
    pub fn add_holder(&self, digest: &Digest, holder: Repository, media_type: Option<String>) -> io::Result<()> {
        self.amend(digest, |record| record.absorb(Record { size: 0, media_type, holders: vec![holder] }))
    }

    pub fn remove_holder(&self, digest: &Digest, holder: &Repository) -> io::Result<()> {
        self.amend(digest, |record| record.holders.retain(|other| other != holder))
    }

    /// Changes a stored blob's record. Does nothing for a blob that is gone.
    pub(super) fn amend(&self, digest: &Digest, change: impl FnOnce(&mut Record)) -> io::Result<()> {
        let _guard = self.guard(digest);
        let Some(before) = self.record(digest)?.filter(|_| self.contains(digest)) else { return Ok(()) };
        let mut record = before.clone();
        change(&mut record);
        if record.media_type.is_some() {
            self.ledger.mark_manifest(digest);
        }
        if record == before { Ok(()) } else { self.write_record(digest, &record) }
    }

    /// Needs the guard.
    pub(super) fn write_record(&self, digest: &Digest, record: &Record) -> io::Result<()> {
        self.layout.write_json(&self.layout.record(digest), record)
    }
}
