//! Tag lists and referrers: relayed, and kept for when the upstream is gone.

use std::{sync::Arc, time::Duration};

use super::{Cache, Error, Outcome, Pass, tags::answer_in_time};
use crate::{
    oci::{Algorithm, Digest, Repository},
    store::{ListRecord, Record},
    task::Flights,
    upstream::{Fingerprint, Listing, MAX_PAGE_SIZE, Page, Subject},
};

pub struct Lists(Flights<((Repository, Fingerprint), Listing), Result<Page, Error>>);

impl Lists {
    pub fn new() -> Self {
        Self(Flights::new(256, Duration::from_secs(5)))
    }
}

impl Cache {
    pub async fn page(self: &Arc<Self>, pass: &Pass, listing: &Listing) -> Result<(Page, Outcome), Error> {
        let (repository, request) = (pass.repository().clone(), listing.to_string());
        let kept = self.try_on_disk("read a list", move |store| store.list(&repository, &request)).await.flatten();
        let kept = kept.filter(|kept| pass.is_proven() && self.store.touch(&kept.digest));

        let start = || self.clone().fetch_page(pass.clone(), listing.clone());
        let flight = self.lists.0.join((pass.key(), listing.clone()), start).ok_or(Error::TOO_MANY_LOOKUPS);
        match (answer_in_time(pass, flight, kept.is_some()).await, kept) {
            (Ok(page), _) => Ok((page, Outcome::Miss)),
            (Err(error), Some(ListRecord { digest, next, filters_applied })) if error.is_outage() => {
                let stored =
                    self.try_on_disk("read a list", move |store| store.get_bytes(&digest, MAX_PAGE_SIZE)).await;
                let (body, _) = stored.flatten().ok_or(error)?;
                Ok((Page { body: body.into(), next, filters_applied }, Outcome::Stale))
            }
            (Err(error), _) => Err(error),
        }
    }

    async fn fetch_page(self: Arc<Self>, pass: Pass, listing: Listing) -> Result<Page, Error> {
        self.confirm(&pass, &Subject::List(listing.clone())).await?;
        let page = pass.remote.list(&listing).await?;
        self.prove(&pass).await;
        self.keep_page(pass.repository(), &listing, page.clone()).await;
        Ok(page)
    }

    pub async fn keep_page(&self, repository: &Repository, listing: &Listing, page: Page) {
        let (repository, request) = (repository.clone(), listing.to_string());
        let Page { body, next, filters_applied } = page;
        self.try_on_disk("store a list", move |store| {
            let digest = Digest::of(Algorithm::Sha256, &body);
            store.put(&digest, body, Record::default())?;
            store.set_list(&repository, &request, &ListRecord { digest, next, filters_applied })
        })
        .await;
    }
}
