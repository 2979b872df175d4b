//! `warm`, `pin` and `unpin`.

use std::sync::Arc;

use anyhow::{Result, bail};
use futures_util::{StreamExt, stream};

use super::{
    Event,
    inventory::{self, inventory},
    session::Reporter,
};
use crate::{
    cache::{Cache, Gathered, Image, Tally},
    oci::Platform,
    store::{Pin, Scope, now_millis},
    text,
};

const IMAGES_AT_ONCE: usize = 4;

pub async fn warm(cache: &Arc<Cache>, images: &[Image], scope: &Scope, pin: bool, reporter: &Reporter) {
    let fetches: Vec<_> = images.iter().map(|image| warm_one(cache, image, scope, pin, reporter)).collect();
    // Held to the end, or a long list would evict its own beginning and still report success.
    let _held: Vec<_> = stream::iter(fetches).buffer_unordered(IMAGES_AT_ONCE).collect().await;
}

async fn warm_one(
    cache: &Arc<Cache>,
    image: &Image,
    scope: &Scope,
    pin: bool,
    reporter: &Reporter,
) -> Option<Gathered> {
    let tally = Tally::default();
    let fetch = async {
        let gathered = cache.gather(image, scope, &tally).await?;
        if pin {
            cache.pin(gathered.pin.clone()).await?;
        }
        anyhow::Ok(gathered)
    };
    let subject = image.to_string();
    let result = reporter.showing(&subject, &tally, fetch).await;
    let event = match &result {
        Ok(Gathered { pin: held, is_stale: true, .. }) => Event::Stale {
            subject,
            note: format!("{}, as last seen: the upstream did not confirm it", describe(held, pin)),
        },
        Ok(gathered) => Event::Done { subject, note: describe(&gathered.pin, pin) },
        Err(error) => Event::Failed { subject, cause: format!("{error:#}") },
    };
    reporter.send(event).await;
    result.ok()
}

/// Pins what is cached of an image as it is, and fetches one that is not whole.
pub async fn pin(cache: &Arc<Cache>, images: &[Image], reporter: &Reporter) -> Result<()> {
    let (inventory, mut missing) = (inventory(cache).await?, Vec::new());
    for image in images {
        match inventory::find(cache, &inventory, image).await? {
            Some(cached) if cached.tree.is_complete => {
                let pin = Pin {
                    repository: cached.repository.clone(),
                    reference: image.reference.clone(),
                    digest: cached.listed.digest.clone(),
                    scope: Scope { platforms: cached.tree.platforms.clone(), referrers: false },
                    content: cached.tree.whole.clone(),
                    seen: now_millis(),
                };
                let note = describe(&pin, true);
                reporter.finished(image, cache.pin(pin).await.map(|()| note).map_err(Into::into)).await;
            }
            _ => missing.push(image.clone()),
        }
    }
    let scope = Scope { platforms: vec![Platform::of_this_machine()], referrers: false };
    warm(cache, &missing, &scope, true, reporter).await;
    Ok(())
}

pub async fn unpin(cache: &Arc<Cache>, images: &[Image], reporter: &Reporter) {
    for image in images {
        let unpinned = async {
            for repository in cache.candidates(&image.locator).await? {
                if cache.unpin(&repository, &image.reference).await? {
                    return Ok("unpinned".to_owned());
                }
            }
            bail!("it is not pinned; `pullthru ls` shows what is")
        };
        reporter.finished(image, unpinned.await).await;
    }
}

pub fn describe(image: &Pin, is_pinned: bool) -> String {
    let size = text::size(image.content.values().sum());
    format!("{}, {size}{}", image.digest, if is_pinned { ", pinned" } else { "" })
}
