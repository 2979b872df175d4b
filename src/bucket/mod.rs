//! The S3 bucket that replicas share: a second tier that is never worth failing a pull for.

mod blobs;
mod connector;
mod health;
mod key;
mod names;
mod prune;
mod upload;

use std::time::Duration;

use anyhow::{Context, Result};
pub use blobs::{Holder, SharedRecord};
use bytes::Bytes;
use futures_util::TryFutureExt;
pub use health::{Activity, Error, Health};
pub use key::Key;
pub use names::{Dated, SharedPage, SharedPin};
use object_store::{
    ObjectStore, ObjectStoreExt, PutMode, RetryConfig, UpdateVersion,
    aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey},
    path::Path,
};
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    config::{BaseUrl, BucketUrl, Config},
    egress::{Dialer, Target},
    metrics::METRICS,
    task::Flights,
};

const FORMAT: u64 = 1;
/// For a small object that a client is waiting on, for a first contact, and for any other request.
const READ_PATIENCE: Duration = Duration::from_millis(1500);
const CHECK_PATIENCE: Duration = Duration::from_secs(5);
const PATIENCE: Duration = Duration::from_secs(60);
const MAX_DOCUMENT: usize = 16 << 20;
const UPDATE_ATTEMPTS: usize = 8;

pub struct Bucket {
    pub url: BucketUrl,
    pub endpoint: Target,
    pub health: Health,
    s3: AmazonS3,
    /// A whole cluster may ask for one new tag at once.
    lookups: Flights<Key, Result<Option<Bytes>, Error>>,
}

impl Bucket {
    /// `None` without `storage.s3`. Contacts nothing.
    pub fn open(config: &Config, dialer: &Dialer) -> Result<Option<Self>> {
        let Some(url) = config.storage.s3.get() else { return Ok(None) };
        let mut builder = AmazonS3Builder::new();
        for (name, value) in crate::config::Environment::of_process().starting_with("AWS_") {
            if let Ok(key) = name.to_ascii_lowercase().parse() {
                builder = builder.with_config(key, value);
            }
        }
        let setting = |key| builder.get_config_value(&key);
        let region = setting(AmazonS3ConfigKey::Region).unwrap_or_else(|| "us-east-1".into());
        let endpoint = setting(AmazonS3ConfigKey::S3Endpoint).or(setting(AmazonS3ConfigKey::Endpoint));
        let endpoint = endpoint.unwrap_or_else(|| format!("https://s3.{region}.amazonaws.com"));
        let endpoint = endpoint.parse::<BaseUrl>().map_err(|problem| anyhow::anyhow!("AWS_ENDPOINT_URL: {problem}"))?;
        let s3 = builder
            .with_bucket_name(&url.bucket)
            .with_allow_http(true)
            // Not every compatible store can delete in bulk.
            .with_disable_bulk_delete(true)
            .with_retry(RetryConfig { max_retries: 1, ..RetryConfig::default() })
            .with_http_connector(connector::Connector::new(dialer.clone()))
            .build()
            .context("storage.s3: the AWS_* variables do not fit together")?;
        Ok(Some(Self {
            url: url.clone(),
            endpoint: Target::of(&endpoint.to_string().parse()?),
            health: Health::new(url),
            s3,
            lookups: Flights::new(4096, READ_PATIENCE),
        }))
    }

    /// Whether the bucket answers, in a format that this release knows. Comes before any write.
    pub async fn check(&self) -> Result<(), Error> {
        if self.has_format(CHECK_PATIENCE).await? {
            return Ok(());
        }
        self.put(&Key::format(), format!("{FORMAT}\n").into(), PutMode::Overwrite).await
    }

    /// Whether it also answers fast enough for a client to wait. Connecting and logging in do not count.
    pub async fn check_for_clients(&self) -> Result<(), Error> {
        let started = tokio::time::Instant::now();
        self.check().await?;
        if started.elapsed() < READ_PATIENCE { Ok(()) } else { self.has_format(READ_PATIENCE).await.map(drop) }
    }

    /// False where no mirror has written yet, and an error for a format that is not ours.
    async fn has_format(&self, patience: Duration) -> Result<bool, Error> {
        let found = tokio::time::timeout(patience, self.get(&Key::format(), 64)).await.map_err(|_| Error::slow())??;
        let Some((text, _)) = found else { return Ok(false) };
        match String::from_utf8_lossy(&text).trim().parse::<u64>() {
            Ok(FORMAT) => Ok(true),
            Ok(newer) if newer > FORMAT => Err(Error::other(format!(
                "it has format {newer}, and this release reads up to {FORMAT}; upgrade pullthru"
            ))),
            _ => Err(Error::other("its format object holds no version; delete that object, or choose another prefix")),
        }
    }

    /// Writes, reads and deletes an object, as a mirror would.
    pub async fn try_out(&self) -> Result<(), Error> {
        let key = Key::probe();
        let content = Bytes::from(fastrand::u64(..).to_string());
        self.put(&key, content.clone(), PutMode::Create).await?;
        let read = self.get(&key, 64).await;
        self.delete(&key).await?;
        read?
            .filter(|(bytes, _)| *bytes == content)
            .map(drop)
            .ok_or_else(|| Error::other("it returned other bytes than were written"))
    }

    /// For a waiting client: a bucket that is failing or slow simply does not have it.
    async fn quickly<T>(&self, read: impl Future<Output = Result<Option<T>, Error>>) -> Option<T> {
        if !self.health.is_readable() {
            return None;
        }
        let result = tokio::time::timeout(READ_PATIENCE, Box::pin(read)).await.unwrap_or_else(|_| Err(Error::slow()));
        result.inspect_err(|error| self.health.failed(Activity::Reading, error)).ok()?
    }

    /// A small object, read once for all the clients that are waiting on it.
    async fn look_up(&self, key: &Key, limit: usize) -> Option<Bytes> {
        let start = || self.get(key, limit).map_ok(|found| found.map(|(bytes, _)| bytes));
        self.quickly(async {
            let Some(flight) = self.lookups.join(key.clone(), start) else { return Ok(None) };
            flight.answer().await.unwrap_or(Ok(None))
        })
        .await
    }

    async fn look_up_document<T: DeserializeOwned>(&self, key: &Key) -> Option<T> {
        self.parse(key, &self.look_up(key, MAX_DOCUMENT).await?)
    }

    fn parse<T: DeserializeOwned>(&self, key: &Key, bytes: &[u8]) -> Option<T> {
        serde_json::from_slice(bytes).inspect_err(|_| self.health.damaged(key)).ok()
    }

    /// A damaged document counts as none, so that the next write repairs it.
    async fn document<T: DeserializeOwned>(&self, key: &Key) -> Result<(Option<T>, PutMode), Error> {
        let Some((bytes, version)) = self.get(key, MAX_DOCUMENT).await? else { return Ok((None, PutMode::Create)) };
        let parsed = self.parse(key, &bytes);
        Ok((parsed, if version.e_tag.is_some() { PutMode::Update(version) } else { PutMode::Overwrite }))
    }

    /// Changes a document unless another replica has changed it first, and then starts again from theirs.
    async fn update<T: Serialize + DeserializeOwned>(
        &self,
        key: &Key,
        change: impl Fn(Option<T>) -> Option<T>,
    ) -> Result<(), Error> {
        for _ in 0..UPDATE_ATTEMPTS {
            let (present, mode) = self.document(key).await?;
            let Some(changed) = change(present) else { return Ok(()) };
            match self.put(key, serde_json::to_vec(&changed).map_err(Error::other)?.into(), mode).await {
                Err(Error::Conflict) => tokio::time::sleep(Duration::from_millis(fastrand::u64(5..100))).await,
                written => return written,
            }
        }
        Err(Error::Conflict)
    }

    fn get(
        &self,
        key: &Key,
        limit: usize,
    ) -> impl Future<Output = Result<Option<(Bytes, UpdateVersion)>, Error>> + use<> {
        let (s3, path) = (self.s3.clone(), self.path(key));
        let read = async move {
            let object = match s3.get(&path).await {
                Err(object_store::Error::NotFound { .. }) => return Ok(None),
                found => found?,
            };
            let version = UpdateVersion { e_tag: object.meta.e_tag.clone(), version: None };
            // What is too large is damaged, as an empty one would be.
            let bytes = if object.meta.size > limit as u64 { Bytes::new() } else { object.bytes().await? };
            METRICS.bucket_bytes.with_label_values(&["read"]).inc_by(bytes.len() as u64);
            Ok(Some((bytes, version)))
        };
        async { tokio::time::timeout(PATIENCE, read).await.map_err(|_| Error::slow())? }
    }

    async fn put(&self, key: &Key, bytes: Bytes, mode: PutMode) -> Result<(), Error> {
        let length = bytes.len() as u64;
        in_time(self.s3.put_opts(&self.path(key), bytes.into(), mode.into())).await?;
        METRICS.bucket_bytes.with_label_values(&["written"]).inc_by(length);
        Ok(())
    }

    async fn delete(&self, key: &Key) -> Result<(), Error> {
        in_time(self.s3.delete(&self.path(key))).await
    }

    fn path(&self, key: &Key) -> Path {
        let text = format!("{}/{key}", self.url.prefix);
        Path::parse(&text).unwrap_or_else(|_| text.into())
    }
}

async fn in_time<T>(request: impl Future<Output = object_store::Result<T>>) -> Result<T, Error> {
    Ok(tokio::time::timeout(PATIENCE, request).await.map_err(|_| Error::slow())??)
}
