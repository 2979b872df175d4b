//! Learns at start what the directory holds, and clears away what a crash left.

use std::{
    collections::{HashMap, HashSet},
    fs::{self, File},
    io::{self, Read},
};

use super::{
    Store,
    layout::{if_present, names_in, parse_json},
    ledger::{Entry, micros},
    record::Record,
};
use crate::oci::{Algorithm, Digest};

impl Store {
    pub(super) fn scan(&self, mut entries: HashMap<Digest, Entry>) -> io::Result<()> {
        for name in names_in(&self.layout.folder("tmp"))? {
            let path = self.layout.folder("tmp").join(name);
            // It may be another command's, and gone already.
            let _ = fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path));
        }

        // A blob counts only together with its record.
        let mut records: HashSet<_> = self.digests_in("records")?.into_iter().collect();
        let (mut found, mut changed) = (HashMap::with_capacity(records.len()), HashSet::new());
        for digest in self.digests_in("blobs")? {
            let entry = match entries.remove(&digest) {
                _ if !records.contains(&digest) => None,
                Some(remembered) => Some(remembered),
                None => self.rebuild_entry(&digest)?.inspect(|_| changed.extend([digest.clone()])),
            };
            match entry {
                Some(entry) => {
                    records.remove(&digest);
                    found.insert(digest, entry);
                }
                None => drop(if_present(fs::remove_file(self.layout.blob(&digest)))?),
            }
        }
        for orphan in records {
            if_present(fs::remove_file(self.layout.record(&orphan)))?;
        }
        changed.extend(entries.into_keys());
        self.ledger.load(found, changed);

        self.adopt_partials()
    }

    fn digests_in(&self, folder: &str) -> io::Result<Vec<Digest>> {
        let mut digests = Vec::new();
        for algorithm in Algorithm::ALL {
            let folder = self.layout.folder(folder).join(algorithm.name());
            for shard in names_in(&folder)? {
                let names = names_in(&folder.join(&shard))?.into_iter().filter(|hex| hex.get(..2) == Some(&shard));
                digests.extend(names.filter_map(|hex| Digest::from_hex(algorithm, &hex)));
            }
        }
        Ok(digests)
    }

    /// Looks only at the record. As with the index, a blob that was cut short is noticed when it is opened.
    fn rebuild_entry(&self, digest: &Digest) -> io::Result<Option<Entry>> {
        let Some(mut file) = if_present(File::open(self.layout.record(digest)))? else { return Ok(None) };
        let metadata = file.metadata()?;
        let mut bytes = vec![0; metadata.len() as usize];
        file.read_exact(&mut bytes)?;
        let (record, used) = (parse_json::<Record>(&bytes), micros(metadata.modified()?));
        Ok(record.map(|record| Entry { size: record.size, used, is_manifest: record.media_type.is_some() }))
    }

    fn adopt_partials(&self) -> io::Result<()> {
        let folder = self.layout.folder("partial");
        for name in names_in(&folder)? {
            let digest = name.trim_end_matches(".json").replace('-', ":").parse().ok();
            match digest
                .filter(|digest| !self.contains(digest))
                .and_then(|digest| Some((self.checkpoint(&digest)?, digest)))
            {
                Some((checkpoint, digest)) => {
                    self.ledger.claim_partial(&digest);
                    self.ledger.charge_partial(&digest, super::ledger::charge(checkpoint.size));
                    self.ledger.release_partial(&digest, true);
                }
                None => drop(fs::remove_file(folder.join(name))),
            }
        }
        Ok(())
    }
}
