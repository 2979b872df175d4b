//! Takes from the bucket what other replicas have learned. Without one, nothing is ever found here.

use std::sync::Arc;

use super::{Cache, Error, Pass};
use crate::{
    bucket::{Dated, Key, SharedPage, SharedRecord},
    oci::{Digest, Manifest, Reference, Repository, Tag},
    store::{TagRecord, Visibility},
    upstream::{Listing, Page},
};

const HOLDERS_CHECKED: usize = 4;

impl Cache {
    /// Takes over the bucket's verdict on a repository if it is newer than ours.
    pub(super) async fn borrow_visibility(&self, repository: &Repository) -> Option<Visibility> {
        let shared: Visibility = self.bucket()?.name(&Key::visibility(repository)).await?.value?;
        if self.visibility(repository).await.is_none_or(|known| known.seen < shared.seen) {
            self.keep_visibility(repository, shared).await.ok()?;
        }
        self.visibility(repository).await
    }

    /// Takes over the bucket's view of a tag if it is newer than `known`. `None` if it is not.
    pub(super) async fn borrow_tag(&self, pass: &Pass, tag: &Tag, known: Option<u64>) -> Option<()> {
        let repository = pass.repository();
        let Dated { seen, value } =
            self.bucket().filter(|_| pass.is_proven())?.name(&Key::tag(repository, tag)).await?;
        if known.is_some_and(|known| known >= seen) {
            return None;
        }
        match value {
            Some(digest) => {
                // A tag that we could not serve would only take the place of one that we can.
                self.cached_manifest(pass, &digest).await?;
                let _ = self.keep_tag(repository, tag, TagRecord { digest, seen }).await;
                Some(())
            }
            None if self.pins.get(repository, &Reference::Tag(tag.clone())).is_some() => None,
            None => {
                self.forget_tag(repository, tag).await;
                Some(())
            }
        }
    }

    pub(super) async fn borrow_manifest(&self, pass: &Pass, digest: &Digest) -> Option<Manifest> {
        let bucket = self.bucket()?;
        let record = bucket.record(digest).await.filter(|record| opens(pass, record))?;
        bucket.manifest(digest, &record).await
    }

    /// The bucket's record of a blob, once it is certain that the pass's repository holds it.
    pub(super) async fn borrow_blob(
        self: &Arc<Self>,
        pass: &Pass,
        digest: &Digest,
    ) -> Result<Option<SharedRecord>, Error> {
        let Some(bucket) = self.bucket() else { return Ok(None) };
        let Some(record) = bucket.record(digest).await else { return Ok(None) };
        if !opens(pass, &record) {
            self.establish(pass, digest, self.is_public_in_bucket(&record).await).await?;
        }
        Ok(Some(record))
    }

    /// A record's word is not enough: its holder may have turned private since it was written.
    async fn is_public_in_bucket(&self, record: &SharedRecord) -> bool {
        for holder in record.holders.iter().rev().filter(|holder| !holder.private).take(HOLDERS_CHECKED) {
            self.borrow_visibility(&holder.repository).await;
            if self.is_public(&holder.repository).await {
                return true;
            }
        }
        false
    }

    /// Whether the bucket says that the pass's repository holds a blob.
    pub(super) async fn is_held_in_bucket(&self, pass: &Pass, digest: &Digest) -> bool {
        let Some(bucket) = self.bucket() else { return false };
        bucket.record(digest).await.is_some_and(|record| opens(pass, &record))
    }

    pub(super) async fn borrow_page(&self, pass: &Pass, listing: &Listing) -> Option<Page> {
        let key = Key::list(pass.repository(), &listing.to_string());
        let page: SharedPage = self.bucket().filter(|_| pass.is_proven())?.name(&key).await?.value?;
        (!page.private || !pass.is_public()).then(|| Page {
            body: page.body.into(),
            next: page.next,
            filters_applied: page.filters_applied,
        })
    }
}

/// This replica may still take a repository for public that another has found to be private.
fn opens(pass: &Pass, record: &SharedRecord) -> bool {
    let holder = record.holders.iter().find(|holder| holder.repository == *pass.repository());
    pass.is_proven() && holder.is_some_and(|holder| !(holder.private && pass.is_public()))
}
