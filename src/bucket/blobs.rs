//! Blobs in the bucket, each with a record that is written after it and says that it is whole.

use std::{fs::File, sync::Arc, time::Duration};

use bytes::{Bytes, BytesMut};
use futures_util::{TryStreamExt, stream::BoxStream};
use object_store::{MultipartUpload, ObjectStoreExt, PutMode};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::{Activity, Bucket, Error, Key, in_time};
use crate::{
    metrics::METRICS,
    oci::{Digest, Hasher, MAX_MANIFEST_SIZE, Manifest, Repository},
    store::{now_millis, read_at},
    task::blocking,
};

/// Each chunk is checked before a client sees it. The digest alone would show damage only at the end,
/// when it is too late to switch to the upstream without failing the pull.
const CHUNK: u64 = 256 << 10;
const CHUNK_PATIENCE: Duration = Duration::from_secs(3);
const SMALLEST_PART: u64 = 8 << 20;
const MAX_PARTS: u64 = 10_000;
const MAX_HOLDERS: usize = 1024;

#[derive(Clone, Serialize, Deserialize)]
pub struct SharedRecord {
    pub size: u64,
    pub media_type: Option<String>,
    pub holders: Vec<Holder>,
    /// The CRC-32 of each chunk.
    checksums: Vec<u32>,
    /// When a replica last vouched for it, in milliseconds since 1970.
    seen: u64,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Holder {
    pub repository: Repository,
    /// Kept with the content, so that it holds whatever a replica believes of the repository.
    pub private: bool,
}

/// A blob on its way out of the bucket.
pub struct Object<'a> {
    bucket: &'a Bucket,
    digest: &'a Digest,
    record: &'a SharedRecord,
    body: BoxStream<'static, object_store::Result<Bytes>>,
    received: BytesMut,
    delivered: u64,
}

impl Bucket {
    /// For a waiting client.
    pub async fn record(&self, digest: &Digest) -> Option<SharedRecord> {
        self.quickly(self.read_record(digest)).await
    }

    /// For a waiting client.
    pub async fn manifest(&self, digest: &Digest, record: &SharedRecord) -> Option<Manifest> {
        self.quickly(self.read_manifest(digest, record)).await
    }

    /// For a waiting client.
    pub async fn object<'a>(&'a self, digest: &'a Digest, record: &'a SharedRecord) -> Option<Object<'a>> {
        let open = async {
            match self.s3.get(&self.path(&Key::blob(digest))).await {
                Ok(found) if found.meta.size == record.size => Ok(Some(found.into_stream())),
                Ok(_) | Err(object_store::Error::NotFound { .. }) => self.discard(digest).await.map(|()| None),
                Err(error) => Err(error.into()),
            }
        };
        let body = self.quickly(open).await?;
        Some(Object { bucket: self, digest, record, body, received: BytesMut::new(), delivered: 0 })
    }

    /// Uploads a blob unless it is there, and adds its holders. Either way it counts as used just now.
    pub async fn share(
        &self,
        digest: &Digest,
        file: Arc<File>,
        size: u64,
        media_type: Option<&str>,
        holders: &[Holder],
    ) -> Result<(), Error> {
        let checksums = match self.read_record(digest).await? {
            Some(record) if record.size == size => record.checksums,
            _ => match self.upload(digest, file, size).await? {
                Some(checksums) => checksums,
                None => return Ok(()),
            },
        };
        let merge = |present: Option<SharedRecord>| {
            let (known_type, mut all) =
                present.map(|present| (present.media_type, present.holders)).unwrap_or_default();
            all.retain(|known| !holders.iter().any(|holder| holder.repository == known.repository));
            all.extend_from_slice(holders);
            all.drain(..all.len().saturating_sub(MAX_HOLDERS));
            let media_type = known_type.or(media_type.map(str::to_owned));
            Some(SharedRecord { size, media_type, holders: all, checksums: checksums.clone(), seen: now_millis() })
        };
        for holder in holders.iter().filter(|_| media_type.is_some()) {
            self.put(&Key::manifest_mark(&holder.repository, digest), Bytes::new(), PutMode::Overwrite).await?;
        }
        self.update(&Key::record(digest), merge).await
    }

    /// Withdraws a damaged blob's record, so that the next replica to have the blob uploads it again.
    pub async fn discard(&self, digest: &Digest) -> Result<(), Error> {
        self.health.damaged(&Key::blob(digest));
        self.delete(&Key::record(digest)).await
    }

    pub(super) async fn read_record(&self, digest: &Digest) -> Result<Option<SharedRecord>, Error> {
        let record: Option<SharedRecord> = self.document(&Key::record(digest)).await?.0;
        Ok(record.filter(|record| record.checksums.len() as u64 == record.size.div_ceil(CHUNK)))
    }

    pub(super) async fn read_manifest(
        &self,
        digest: &Digest,
        record: &SharedRecord,
    ) -> Result<Option<Manifest>, Error> {
        let Some(media_type) = &record.media_type else { return Ok(None) };
        match self.get(&Key::blob(digest), MAX_MANIFEST_SIZE).await? {
            Some((bytes, _)) if Digest::of(digest.algorithm(), &bytes) == *digest => {
                // A copy, so that what is cached does not pin the connection's buffer.
                Ok(Manifest::parse(digest.clone(), Some(media_type), Bytes::copy_from_slice(&bytes)))
            }
            _ => self.discard(digest).await.map(|()| None),
        }
    }

    /// Returns the checksums, or `None` if the local copy turns out to be damaged.
    async fn upload(&self, digest: &Digest, file: Arc<File>, size: u64) -> Result<Option<Vec<u32>>, Error> {
        let mut parts = Parts { file, size, offset: 0, hasher: Hasher::new(digest.algorithm()), checksums: Vec::new() };
        if size <= SMALLEST_PART {
            let Some(whole) = parts.next().await.filter(|_| parts.hashes_to(digest)) else { return Ok(None) };
            self.put(&Key::blob(digest), whole, PutMode::Overwrite).await?;
            return Ok(Some(parts.checksums));
        }
        let mut upload = in_time(self.s3.put_multipart(&self.path(&Key::blob(digest)))).await?;
        let sent = parts.send(digest, upload.as_mut()).await;
        if !matches!(sent, Ok(true)) {
            // If this fails too, the bucket's lifecycle rule is what clears the parts.
            let _ = in_time(upload.abort()).await;
        }
        Ok(sent?.then_some(parts.checksums))
    }
}

impl Object<'_> {
    /// The next chunk and its offset. `None` at the end, and when the rest must come from elsewhere.
    pub async fn next(&mut self) -> Option<(u64, Bytes)> {
        let (offset, health) = (self.delivered, &self.bucket.health);
        let expected = *self.record.checksums.get((offset.div_ceil(CHUNK)) as usize)?;
        let length = (self.record.size - offset).min(CHUNK) as usize;
        let receive = async {
            while self.received.len() < length {
                self.received
                    .extend_from_slice(&self.body.try_next().await?.ok_or_else(|| Error::other("a blob ended early"))?);
            }
            Ok(self.received.split_to(length).freeze())
        };
        let received = timeout(CHUNK_PATIENCE, receive).await.unwrap_or_else(|_| Err(Error::slow()));
        let chunk = received.inspect_err(|error| health.failed(Activity::Reading, error)).ok()?;
        METRICS.bucket_bytes.with_label_values(&["read"]).inc_by(length as u64);
        if crc32fast::hash(&chunk) != expected {
            return self.bucket.quickly(async { self.bucket.discard(self.digest).await.map(|()| None) }).await;
        }
        self.delivered += length as u64;
        Some((offset, chunk))
    }
}

/// Reads a file one part at a time, which is all the memory that an upload takes.
struct Parts {
    file: Arc<File>,
    size: u64,
    offset: u64,
    hasher: Hasher,
    checksums: Vec<u32>,
}

impl Parts {
    /// Returns whether the file was sound, and so the upload completed.
    async fn send(&mut self, digest: &Digest, upload: &mut dyn MultipartUpload) -> Result<bool, Error> {
        while self.offset < self.size {
            let Some(part) = self.next().await else { return Ok(false) };
            let length = part.len() as u64;
            in_time(upload.put_part(part.into())).await?;
            METRICS.bucket_bytes.with_label_values(&["written"]).inc_by(length);
        }
        if !self.hashes_to(digest) {
            return Ok(false);
        }
        in_time(upload.complete()).await.map(|_| true)
    }

    async fn next(&mut self) -> Option<Bytes> {
        let (file, offset, mut hasher) = (self.file.clone(), self.offset, self.hasher.clone());
        let length = self.size.div_ceil(MAX_PARTS).next_multiple_of(CHUNK).max(SMALLEST_PART).min(self.size - offset);
        let read = blocking(move || {
            let part = read_at(&file, offset, length as usize)?;
            hasher.update(&part);
            let checksums: Vec<_> = part.chunks(CHUNK as usize).map(crc32fast::hash).collect();
            std::io::Result::Ok((part, hasher, checksums))
        });
        let (part, hasher, checksums) =
            read.await.inspect_err(|error| tracing::warn!("cannot read a blob to upload it: {error}")).ok()?;
        (self.offset, self.hasher) = (offset + length, hasher);
        self.checksums.extend(checksums);
        Some(part)
    }

    fn hashes_to(&self, digest: &Digest) -> bool {
        let is_sound = self.hasher.clone().finish() == *digest;
        if !is_sound {
            tracing::warn!("the stored {digest} is damaged, and is not uploaded; run `pullthru verify`");
        }
        is_sound
    }
}
