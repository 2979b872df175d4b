//! Streams a blob that the disk cannot take straight to one client, still verified.

use std::{fs::File, ops::Range, sync::Arc};

use bytes::Bytes;
use parking_lot::Mutex;

use super::Error;
use crate::{
    oci::{Digest, Hasher},
    upstream::{Remote, Transfer},
};

/// What a download leaves to its clients when it cannot store the blob.
pub struct Handover {
    pub size: u64,
    /// The part that did reach the disk, and its length.
    pub prefix: Option<(Arc<File>, u64)>,
    /// The hash of that part.
    pub hasher: Hasher,
    pub reason: String,
    /// The reply that is already open, for whoever comes first.
    pub first: Mutex<Option<Transfer>>,
}

pub struct Relay {
    transfer: Transfer,
    hasher: Hasher,
    remote: Remote,
    digest: Digest,
}

impl Handover {
    pub fn prefix_length(&self) -> u64 {
        self.prefix.as_ref().map_or(0, |(_, length)| *length)
    }

    pub fn relay(&self, remote: &Remote, digest: &Digest) -> Relay {
        let (remote, digest, from) = (remote.clone(), digest.clone(), self.prefix_length());
        let fresh = || Transfer::unopened(remote.clone(), digest.clone(), from..self.size, Some(self.size));
        let mut transfer = self.first.lock().take().unwrap_or_else(fresh);
        transfer.retarget(from..self.size);
        Relay { transfer, hasher: self.hasher.clone(), remote, digest }
    }
}

impl Relay {
    /// The next bytes of `wanted`. Its last ones come only after the whole blob has been verified.
    pub async fn next(&mut self, wanted: Range<u64>) -> Result<Bytes, Error> {
        loop {
            let offset = self.transfer.span().start;
            let chunk = self.advance().await?.ok_or(Error::INTERRUPTED)?;
            let local = |at: u64| at.saturating_sub(offset).min(chunk.len() as u64) as usize;
            let part = chunk.slice(local(wanted.start)..local(wanted.end));
            if part.len() as u64 == wanted.end - wanted.start {
                self.verify().await?;
            }
            if !part.is_empty() {
                return Ok(part);
            }
        }
    }

    /// Reads the rest of the blob for the sake of its hash.
    pub async fn verify(&mut self) -> Result<(), Error> {
        while self.advance().await?.is_some() {}
        let actual = self.hasher.clone().finish();
        if actual == self.digest { Ok(()) } else { Err(mismatch(&self.remote, &self.digest, &actual)) }
    }

    async fn advance(&mut self) -> Result<Option<Bytes>, Error> {
        Ok(self.transfer.next().await?.inspect(|chunk| self.hasher.update(chunk)))
    }
}

/// Reports content that is not what its digest promises.
pub fn mismatch(remote: &Remote, expected: &Digest, actual: &Digest) -> Error {
    let cause =
        format!("what arrived for {expected} hashes to {actual}; something on the way may be altering downloads");
    let error = remote.upstream.failure(cause).into();
    remote.upstream.health.failed(&error);
    error.into()
}
