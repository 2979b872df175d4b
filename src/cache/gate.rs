//! Who may see a repository, and in whose name it is fetched.
//!
//! A repository is public when the upstream serves it to an anonymous client. When in doubt, it is not.

use std::{sync::Arc, time::Duration};

use quick_cache::sync::Cache as Memory;
use tokio::{
    sync::Mutex,
    time::{Instant, timeout},
};

use super::{Cache, Error};
use crate::{
    config::Config,
    oci::{Reference, Repository},
    store::{Record, Visibility, now_millis},
    task::{Flight, Flights},
    upstream::{self, Fingerprint, Identity, Keychain, Login, Remote, Subject, Upstream},
};

/// How long visibility is believed for cached content, and before an account fetches anything new.
const RECHECK_AFTER: Duration = Duration::from_secs(300);
const RECHECK_BEFORE_FETCH: Duration = Duration::from_secs(60);
/// A tag is the one way to learn of new content, so it gets almost no grace.
const RECHECK_BEFORE_TAG: Duration = Duration::from_secs(1);
/// How long the upstream's yes to a client's login holds.
const LOGIN_HOLDS_FOR: Duration = Duration::from_secs(120);
const RECHECK_PATIENCE: Duration = Duration::from_secs(5);

pub struct Gate {
    pub(super) keychain: Arc<Keychain>,
    known: Memory<Repository, Visibility>,
    /// Keeps memory and disk in the same order.
    recording: Mutex<()>,
    probes: Flights<(Repository, Subject), Result<Verdict, Error>>,
    /// When a repository was last rechecked in the background, whatever came of it.
    rechecked: Memory<Repository, Instant>,
    logins: Memory<(Repository, Fingerprint), Instant>,
}

pub enum Visitor {
    Client(Option<Arc<Login>>),
    /// Someone with access to the data directory, who needs nothing shared with them.
    Operator,
}

/// Leave to read one repository.
#[derive(Clone)]
pub struct Pass {
    pub remote: Remote,
    standing: Standing,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Standing {
    /// Nothing is known yet. Only what the upstream hands out anonymously may be served.
    Unproven,
    Public,
    Private,
}

#[derive(Clone)]
enum Verdict {
    Public,
    Private,
    /// Neither anonymous clients nor the account can see it. A client's own login may.
    Unseen(upstream::Error),
}

impl Gate {
    pub fn new(config: &Config) -> anyhow::Result<Self> {
        Ok(Self {
            keychain: Arc::new(Keychain::open(config)?),
            known: Memory::new(16_384),
            recording: Mutex::new(()),
            probes: Flights::new(4096, RECHECK_PATIENCE),
            rechecked: Memory::new(4096),
            logins: Memory::new(16_384),
        })
    }
}

impl Pass {
    pub fn repository(&self) -> &Repository {
        &self.remote.repository
    }

    pub fn is_public(&self) -> bool {
        self.standing == Standing::Public
    }

    /// Whether anything cached may be served on this pass.
    pub fn is_proven(&self) -> bool {
        self.standing != Standing::Unproven
    }

    pub fn opens(&self, record: &Record) -> bool {
        self.is_proven() && record.is_held_by(self.repository())
    }

    /// Equal for passes to which the upstream gives the same answers.
    pub fn key(&self) -> (Repository, Fingerprint) {
        (self.repository().clone(), self.remote.identity.fingerprint())
    }
}

impl Cache {
    /// `subject` is what the visitor is after, which is also the one thing known to be worth probing.
    pub async fn admit(
        self: &Arc<Self>,
        repository: &Repository,
        subject: &Subject,
        visitor: &Visitor,
    ) -> Result<Pass, Error> {
        let upstream = self.upstream_for(repository)?;
        let has_account = self.gate.keychain.covers(repository);
        let uses_logins = has_account || upstream.client_credentials;
        let identity = if has_account { Identity::Account(self.gate.keychain.clone()) } else { Identity::Anonymous };
        let pass = |standing| Pass { remote: upstream.remote(repository.clone(), identity), standing };

        let verdict = match self.visibility(repository).await {
            None if !uses_logins => return Ok(pass(Standing::Unproven)),
            None => self.probe(upstream, repository, subject)?.answer().await.ok_or(Error::INTERRUPTED)??,
            Some(known) => {
                if (uses_logins || known.private) && is_older(known, RECHECK_AFTER) {
                    self.recheck_in_background(upstream, repository, subject);
                }
                if known.private { Verdict::Private } else { Verdict::Public }
            }
        };
        let is_shared = || matches!(visitor, Visitor::Operator) || self.config.access.share.matches(repository);
        let takes_logins = upstream.client_credentials && !matches!(visitor, Visitor::Operator);
        match (verdict, visitor) {
            (Verdict::Public, _) => Ok(pass(Standing::Public)),
            (Verdict::Private, _) if has_account && is_shared() => Ok(pass(Standing::Private)),
            (_, Visitor::Client(Some(login))) if takes_logins => {
                Box::pin(self.admit_login(upstream, repository, subject, login)).await
            }
            (Verdict::Private, _) if is_shared() && !takes_logins => Ok(pass(Standing::Private)),
            (Verdict::Private | Verdict::Unseen(upstream::Error::Refused(_)), _) if takes_logins => {
                Err(Error::LoginRequired(format!("{repository} needs your login for {}", repository.registry())))
            }
            (Verdict::Private, _) => {
                Err(Error::Denied(format!("{repository} is private, and access.share does not list it")))
            }
            (Verdict::Unseen(absence), _) => Err(absence.into()),
        }
    }

    /// The upstream of a repository that the policy allows.
    pub fn upstream_for(&self, repository: &Repository) -> Result<&Arc<Upstream>, Error> {
        let registry = repository.registry();
        let upstream = self.upstreams.get(registry).ok_or_else(|| {
            Error::Unrouted(format!("{registry} is not mirrored here; an [upstreams.\"{registry}\"] table adds it"))
        })?;
        self.config.access.refusal(repository).map_or(Ok(upstream), |refusal| Err(Error::Denied(refusal)))
    }

    /// Comes before asking the upstream, so that an account cannot leak what has just turned private.
    pub(super) async fn confirm(self: &Arc<Self>, pass: &Pass, subject: &Subject) -> Result<(), Error> {
        let Remote { upstream, repository, identity } = &pass.remote;
        let has_account = matches!(identity, Identity::Account(_));
        if !pass.is_public() || !(has_account || upstream.client_credentials) {
            return Ok(());
        }
        let is_tag = matches!(subject, Subject::Manifest(Reference::Tag(_)) | Subject::List(_));
        let known = self.visibility(repository).await;
        if known.is_none_or(|known| is_older(known, if is_tag { RECHECK_BEFORE_TAG } else { RECHECK_BEFORE_FETCH })) {
            // With no verdict, what was last known holds.
            let verdict = timeout(RECHECK_PATIENCE, self.probe(upstream, repository, subject)?.answer()).await;
            if let Ok(Some(Ok(Verdict::Unseen(absence)))) = verdict
                && self.is_public(repository).await
            {
                return Err(absence.into());
            }
        }
        if self.is_public(repository).await { Ok(()) } else { Err(Error::TurnedPrivate) }
    }

    /// Comes after the upstream has delivered, and before anything is stored.
    pub(super) async fn prove(&self, pass: &Pass) {
        if !pass.is_proven() && self.visibility(pass.repository()).await.is_none() {
            // Unrecorded, it is merely unproven again after a restart.
            let _ = self.record_visibility(pass.repository(), Visibility { private: false, seen: now_millis() }).await;
        }
    }

    pub(super) async fn is_public(&self, repository: &Repository) -> bool {
        self.visibility(repository).await.is_some_and(|known| !known.private)
    }

    pub async fn visibility(&self, repository: &Repository) -> Option<Visibility> {
        if let Some(known) = self.gate.known.get(repository) {
            return Some(known);
        }
        let load = async {
            let repository = repository.clone();
            self.try_on_disk("read a repository's visibility", move |store| store.visibility(&repository))
                .await
                .flatten()
                .ok_or(())
        };
        Box::pin(self.gate.known.get_or_insert_async(repository, load)).await.ok()
    }

    /// Fails only if a record of "public" could not be withdrawn.
    pub async fn record_visibility(&self, repository: &Repository, new: Visibility) -> Result<(), Error> {
        let _turn = self.gate.recording.lock().await;
        let known = self.visibility(repository).await;
        if known.is_some_and(|known| known.seen > new.seen && known.seen <= now_millis()) {
            return Ok(());
        }
        if known.is_none_or(|known| known.private != new.private) {
            let repository = repository.clone();
            let written = self
                .try_on_disk("record a repository's visibility", move |store| store.set_visibility(&repository, new))
                .await;
            if new.private && written.is_none() {
                return Err(Error::Disk("a repository could not be recorded as private".into()));
            }
        }
        self.gate.known.insert(repository.clone(), new);
        Ok(())
    }

    async fn admit_login(
        &self,
        upstream: &Arc<Upstream>,
        repository: &Repository,
        subject: &Subject,
        login: &Arc<Login>,
    ) -> Result<Pass, Error> {
        let remote = upstream.remote(repository.clone(), Identity::Client(login.clone()));
        let key = (repository.clone(), login.fingerprint);
        if self.gate.logins.get(&key).is_none_or(|accepted| accepted.elapsed() >= LOGIN_HOLDS_FOR) {
            let (asked, seen) = (Instant::now(), now_millis());
            remote.check(subject).await.map_err(|error| match error {
                upstream::Error::Refused(_) | upstream::Error::Rejected(_) => Error::LoginRequired(error.to_string()),
                other => other.into(),
            })?;
            if self.visibility(repository).await.is_none_or(|known| !known.private) {
                self.record_visibility(repository, Visibility { private: true, seen }).await?;
            }
            self.gate.logins.insert(key, asked);
        }
        Ok(Pass { remote, standing: Standing::Private })
    }

    fn recheck_in_background(self: &Arc<Self>, upstream: &Arc<Upstream>, repository: &Repository, subject: &Subject) {
        if self.gate.rechecked.get(repository).is_none_or(|last| last.elapsed() >= RECHECK_BEFORE_FETCH) {
            self.gate.rechecked.insert(repository.clone(), Instant::now());
            drop(self.probe(upstream, repository, subject));
        }
    }

    fn probe(
        self: &Arc<Self>,
        upstream: &Arc<Upstream>,
        repository: &Repository,
        subject: &Subject,
    ) -> Result<Flight<Result<Verdict, Error>>, Error> {
        let start = || {
            let (cache, subject) = (self.clone(), subject.clone());
            let anonymous = upstream.remote(repository.clone(), Identity::Anonymous);
            async move { cache.classify(anonymous, &subject).await }
        };
        self.gate.probes.join((repository.clone(), subject.clone()), start).ok_or(Error::TOO_MANY_LOOKUPS)
    }

    async fn classify(&self, anonymous: Remote, subject: &Subject) -> Result<Verdict, Error> {
        let (repository, seen) = (&anonymous.repository, now_millis());
        let verdict = match anonymous.check(subject).await {
            Ok(()) => Verdict::Public,
            Err(error) if !error.is_absence() => return Err(error.into()),
            // Some registries hide private repositories behind a 404, so that is tried with the account too.
            Err(absence) if self.gate.keychain.covers(repository) => {
                let account = Remote { identity: Identity::Account(self.gate.keychain.clone()), ..anonymous.clone() };
                match account.check(subject).await {
                    Ok(()) => Verdict::Private,
                    Err(error) if error.is_absence() => Verdict::Unseen(absence),
                    Err(error)
                        if matches!(absence, upstream::Error::Refused(_)) && self.is_public(repository).await =>
                    {
                        tracing::debug!("taking {repository} for private: {error}");
                        Verdict::Private
                    }
                    Err(error) => return Err(error.into()),
                }
            }
            Err(absence) => Verdict::Unseen(absence),
        };
        let private = match &verdict {
            Verdict::Public => false,
            Verdict::Private => true,
            // Only for a repository already on record, or invented names would fill the disk.
            Verdict::Unseen(upstream::Error::Refused(_))
                if anonymous.upstream.client_credentials && self.visibility(repository).await.is_some() =>
            {
                true
            }
            Verdict::Unseen(_) => return Ok(verdict),
        };
        self.record_visibility(repository, Visibility { private, seen }).await?;
        Ok(verdict)
    }
}

fn is_older(visibility: Visibility, age: Duration) -> bool {
    !super::tags::is_within(visibility.seen, age)
}
