//! Who may see a repository, and in whose name it is fetched.

use std::{sync::Arc, time::Duration};

use quick_cache::sync::Cache as Memory;
use tokio::time::Instant;

use super::{Cache, Error, visibility::Verdict};
use crate::{
    config::Config,
    oci::Repository,
    store::{Record, Visibility, now_millis},
    upstream::{self, Fingerprint, Identity, Keychain, Login, Remote, Subject, Upstream},
};

/// How long the upstream's yes to a client's login holds.
const LOGIN_HOLDS_FOR: Duration = Duration::from_secs(120);

pub struct Gate {
    pub(super) keychain: Arc<Keychain>,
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

impl Gate {
    pub fn new(config: &Config) -> anyhow::Result<Self> {
        Ok(Self { keychain: Arc::new(Keychain::open(config)?), logins: Memory::new(16_384) })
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

        let is_shared = || matches!(visitor, Visitor::Operator) || self.config.access.share.matches(repository);
        let known = match self.visibility(repository).await {
            None => Box::pin(self.borrow_visibility(repository)).await,
            known => known,
        };
        let verdict = match known {
            None if !uses_logins => return Ok(pass(Standing::Unproven)),
            None => match Box::pin(self.probe(repository, subject)).await {
                // Whichever it is, everyone may have it. Unrecorded, it is served to nobody once unshared.
                Err(_) if has_account && is_shared() => Verdict::Private { account_reads: true },
                verdict => verdict?,
            },
            Some(known) => {
                if uses_logins || known.private {
                    self.recheck_if_due(repository, subject, known);
                }
                if known.private { Verdict::Private { account_reads: known.account_reads } } else { Verdict::Public }
            }
        };
        let takes_logins = upstream.client_credentials && !matches!(visitor, Visitor::Operator);
        match (verdict, visitor) {
            (Verdict::Public, _) => Ok(pass(Standing::Public)),
            // The operator can share what the account reads, not what a client's login brought in.
            (Verdict::Private { account_reads }, _)
                if is_shared() && (!takes_logins || has_account && account_reads) =>
            {
                Ok(pass(Standing::Private))
            }
            (_, Visitor::Client(Some(login))) if takes_logins => {
                Box::pin(self.admit_login(upstream, repository, subject, login)).await
            }
            (Verdict::Private { .. } | Verdict::Unseen(upstream::Error::Refused(_)), _) if takes_logins => {
                Err(Error::LoginRequired(format!("{repository} needs your login for {}", repository.registry())))
            }
            (Verdict::Private { .. }, _) => {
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
                self.record_visibility(repository, Visibility { private: true, account_reads: false, seen }).await?;
            }
            self.gate.logins.insert(key, asked);
        }
        Ok(Pass { remote, standing: Standing::Private })
    }
}
