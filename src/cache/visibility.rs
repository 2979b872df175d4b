//! Which repositories are public: those that the upstream serves to an anonymous client.
//!
//! When in doubt, a repository is not.

use std::{sync::Arc, time::Duration};

use quick_cache::sync::Cache as Memory;
use tokio::{sync::Mutex, time::Instant};

use super::{Cache, Error, Pass, tags::is_within};
use crate::{
    bucket::Key,
    oci::{Reference, Repository},
    store::{Visibility, now_millis},
    task::{Flight, Flights},
    upstream::{self, Identity, Remote, Subject},
};

/// How long a verdict is believed: for cached content, and before an account fetches anything new.
const RECHECK_AFTER: Duration = Duration::from_secs(300);
const RECHECK_BEFORE_FETCH: Duration = Duration::from_secs(60);
/// A tag is the one way to learn of new content, so it gets almost no grace.
const RECHECK_BEFORE_TAG: Duration = Duration::from_secs(1);

pub struct Visibilities {
    known: Memory<Repository, Visibility>,
    /// Keeps memory and disk in the same order.
    recording: Mutex<()>,
    probes: Flights<(Repository, Subject), Result<Verdict, Error>>,
    /// When a repository was last rechecked in the background, whatever came of it.
    rechecked: Memory<Repository, Instant>,
}

#[derive(Clone)]
pub enum Verdict {
    Public,
    Private {
        account_reads: bool,
    },
    /// Neither anonymous clients nor the account can see it. A client's own login may.
    Unseen(upstream::Error),
}

impl Visibilities {
    pub fn new() -> Self {
        Self {
            known: Memory::new(16_384),
            recording: Mutex::new(()),
            probes: Flights::new(4096, Duration::from_secs(5)),
            rechecked: Memory::new(4096),
        }
    }
}

impl Cache {
    /// Comes before asking the upstream, so that an account cannot leak what has just turned private.
    pub(super) async fn confirm(self: &Arc<Self>, pass: &Pass, subject: &Subject) -> Result<(), Error> {
        let Remote { upstream, repository, identity } = &pass.remote;
        let has_account = matches!(identity, Identity::Account(_));
        if !pass.is_public() || !(has_account || upstream.client_credentials) {
            return Ok(());
        }
        let known = self.visibility(repository).await;
        let is_newer_than = |age| known.is_some_and(|known| is_within(known.seen, age));
        let is_tag = matches!(subject, Subject::Manifest(Reference::Tag(_)) | Subject::List(_));
        if !is_newer_than(if is_tag { RECHECK_BEFORE_TAG } else { RECHECK_BEFORE_FETCH }) {
            match self.probe(repository, subject).await {
                Ok(Verdict::Unseen(absence)) if self.is_public(repository).await => return Err(absence.into()),
                Err(error)
                    if has_account
                        && !is_newer_than(RECHECK_AFTER)
                        && !self.config.access.share.matches(repository) =>
                {
                    return Err(error);
                }
                _ => {}
            }
        }
        if self.is_public(repository).await { Ok(()) } else { Err(Error::TurnedPrivate) }
    }

    /// Comes after the upstream has delivered, and before anything is stored.
    pub(super) async fn prove(&self, pass: &Pass) {
        if !pass.is_proven() && self.visibility(pass.repository()).await.is_none() {
            // Unrecorded, it is merely unproven again after a restart.
            let _ = self.record_visibility(pass.repository(), Visibility::public(now_millis())).await;
        }
    }

    pub(super) async fn is_public(&self, repository: &Repository) -> bool {
        self.visibility(repository).await.is_some_and(|known| !known.private)
    }

    pub async fn visibility(&self, repository: &Repository) -> Option<Visibility> {
        if let Some(known) = self.visibilities.known.get(repository) {
            return Some(known);
        }
        let load = async {
            let repository = repository.clone();
            let stored = self.try_on_disk("read a repository's visibility", move |store| store.visibility(&repository));
            stored.await.flatten().ok_or(())
        };
        Box::pin(self.visibilities.known.get_or_insert_async(repository, load)).await.ok()
    }

    pub async fn record_visibility(&self, repository: &Repository, new: Visibility) -> Result<(), Error> {
        self.keep_visibility(repository, new).await?;
        self.share_name(Key::visibility(repository), new.seen, Some(new)).await;
        Ok(())
    }

    pub(super) async fn keep_visibility(&self, repository: &Repository, new: Visibility) -> Result<(), Error> {
        let _turn = self.visibilities.recording.lock().await;
        let known = self.visibility(repository).await;
        if known.is_some_and(|known| known.seen > new.seen && known.seen <= now_millis()) {
            return Ok(());
        }
        if known.is_some_and(|known| known.private) && !new.private {
            // Its owner may have deleted images before publishing it, so the upstream must vouch for each anew.
            let disowned = repository.clone();
            self.on_disk(move |store| store.disown(&disowned)).await?;
            self.forget_manifests(repository);
        }
        self.visibilities.known.insert(repository.clone(), new);
        if known.is_none_or(|known| Visibility { seen: new.seen, ..known } != new) {
            let repository = repository.clone();
            let written = self
                .try_on_disk("record a repository's visibility", move |store| store.set_visibility(&repository, new));
            if written.await.is_none() && new.private {
                return Err(Error::Disk("a repository could not be recorded as private".into()));
            }
        }
        Ok(())
    }

    pub(super) async fn probe(self: &Arc<Self>, repository: &Repository, subject: &Subject) -> Result<Verdict, Error> {
        self.start_probe(repository, subject)?.answer().await.ok_or(Error::INTERRUPTED)?
    }

    /// In the background, so that no hit waits for it.
    pub(super) fn recheck_if_due(self: &Arc<Self>, repository: &Repository, subject: &Subject, known: Visibility) {
        let rechecked = &self.visibilities.rechecked;
        if !is_within(known.seen, RECHECK_AFTER)
            && rechecked.get(repository).is_none_or(|last| last.elapsed() >= RECHECK_BEFORE_FETCH)
        {
            rechecked.insert(repository.clone(), Instant::now());
            drop(self.start_probe(repository, subject));
        }
    }

    fn start_probe(
        self: &Arc<Self>,
        repository: &Repository,
        subject: &Subject,
    ) -> Result<Flight<Result<Verdict, Error>>, Error> {
        let anonymous = self.upstream_for(repository)?.remote(repository.clone(), Identity::Anonymous);
        let (cache, asked) = (self.clone(), subject.clone());
        let start = || async move {
            let seen = now_millis();
            // So that another replica's verdict reaches this one during an outage too.
            cache.borrow_visibility(&anonymous.repository).await;
            let verdict = cache.classify(&anonymous, &asked).await?;
            cache.record_verdict(&anonymous, &verdict, seen).await.map(|()| verdict)
        };
        self.visibilities.probes.join((repository.clone(), subject.clone()), start).ok_or(Error::TOO_MANY_LOOKUPS)
    }

    async fn classify(&self, anonymous: &Remote, subject: &Subject) -> Result<Verdict, Error> {
        let repository = &anonymous.repository;
        let was_public = self.is_public(repository).await;
        // Too little to make a repository public, but enough to keep one so where tag lists need a login.
        if let (true, Subject::Blob(digest)) = (was_public, subject)
            && anonymous.blob_size(digest).await.is_ok()
        {
            return Ok(Verdict::Public);
        }
        let absence = match anonymous.check(subject).await {
            Ok(()) => return Ok(Verdict::Public),
            Err(error) if error.is_absence() => error,
            Err(error) => return Err(error.into()),
        };
        if !self.gate.keychain.covers(repository) {
            return Ok(Verdict::Unseen(absence));
        }
        let account = Remote { identity: Identity::Account(self.gate.keychain.clone()), ..anonymous.clone() };
        let was_refused = matches!(absence, upstream::Error::Refused(_));
        match account.check(subject).await {
            // A 404 is how some registries hide a private repository, but it may also have been a push away.
            Ok(()) if !was_refused && anonymous.check(subject).await.is_ok() => Ok(Verdict::Public),
            Ok(()) => Ok(Verdict::Private { account_reads: true }),
            Err(error) if error.is_absence() => Ok(Verdict::Unseen(absence)),
            Err(_) if was_refused && was_public => Ok(Verdict::Private { account_reads: false }),
            Err(error) => Err(error.into()),
        }
    }

    async fn record_verdict(&self, anonymous: &Remote, verdict: &Verdict, seen: u64) -> Result<(), Error> {
        let repository = &anonymous.repository;
        let visibility = match *verdict {
            Verdict::Public => Visibility::public(seen),
            Verdict::Private { account_reads } => Visibility { private: true, account_reads, seen },
            // Only for a repository already on record, or invented names would fill the disk.
            Verdict::Unseen(upstream::Error::Refused(_))
                if anonymous.upstream.client_credentials && self.visibility(repository).await.is_some() =>
            {
                Visibility { private: true, account_reads: false, seen }
            }
            Verdict::Unseen(_) => return Ok(()),
        };
        self.record_visibility(repository, visibility).await
    }
}
