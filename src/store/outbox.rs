//! Notes of what the bucket has yet to hear, as files, so that they outlast a restart.

use std::{fs, io, path::PathBuf};

use serde::{
    Serialize,
    de::{DeserializeOwned, IgnoredAny},
};

use super::{
    Store,
    layout::{if_present, names_in, read_json},
    now_millis,
};
use crate::oci::{Algorithm, Digest};

const TAKEN: &str = "taken";

/// Apart, so that a tag never waits behind a large upload.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lane {
    Names,
    Blobs,
}

impl Store {
    /// Replaces any waiting note about the same subject, unless that one was `seen` later.
    ///
    /// Not synced: the daily refresh makes up for a lost one.
    pub fn post(&self, lane: Lane, subject: &str, seen: u64, note: &impl Serialize) -> io::Result<()> {
        let folder = self.outbox(lane);
        let path = folder.join(Digest::of(Algorithm::Sha256, subject.as_bytes()).hex());
        let _guard = self.guard(&path);
        for waiting in [&path, &path.with_extension(TAKEN)] {
            if read_json(waiting)?.is_some_and(|(other, _): (u64, IgnoredAny)| seen < other && other <= now_millis()) {
                return Ok(());
            }
        }
        fs::create_dir_all(&folder)?;
        let mut staged = self.layout.stage()?;
        io::Write::write_all(&mut staged, &serde_json::to_vec(&(seen, note))?)?;
        staged.persist(path)?;
        Ok(())
    }

    pub fn notes(&self, lane: Lane) -> io::Result<Vec<PathBuf>> {
        let folder = self.outbox(lane);
        let mut paths: Vec<_> =
            names_in(&folder)?.into_iter().map(|name| folder.join(name).with_extension("")).collect();
        paths.sort();
        paths.dedup();
        Ok(paths)
    }

    /// Sets a note aside, so that one posted while it is being sent is not removed with it.
    pub fn take_note<T: DeserializeOwned>(&self, path: &std::path::Path) -> io::Result<Option<T>> {
        let _guard = self.guard(&path);
        if_present(fs::rename(path, path.with_extension(TAKEN)))?;
        Ok(read_json(&path.with_extension(TAKEN))?.map(|(_, note): (u64, T)| note))
    }

    pub fn finish_note(&self, path: &std::path::Path) -> io::Result<()> {
        if_present(fs::remove_file(path.with_extension(TAKEN))).map(drop)
    }

    /// When this bucket was last told of everything in use, in milliseconds since 1970.
    pub fn refreshed(&self, bucket: &str) -> io::Result<Option<u64>> {
        let mark: Option<(String, u64)> = read_json(&self.layout.folder("outbox").join("refreshed"))?;
        Ok(mark.filter(|(known, _)| known == bucket).map(|(_, at)| at))
    }

    pub fn set_refreshed(&self, bucket: &str, at: u64) -> io::Result<()> {
        self.layout.write_json(&self.layout.folder("outbox").join("refreshed"), &(bucket, at))
    }

    fn outbox(&self, lane: Lane) -> PathBuf {
        self.layout.folder("outbox").join(match lane {
            Lane::Names => "names",
            Lane::Blobs => "blobs",
        })
    }
}
