//! The questions that we ask about a repository.

use std::{fmt, sync::Arc, time::Duration};

use bytes::Bytes;
use hyper::{Method, StatusCode, header};
use tokio::time::Instant;

use super::{
    Error, Identity, Upstream,
    exchange::{Ask, Reply},
    retry::Backoff,
};
use crate::{
    egress::Hop,
    oci::{ACCEPTED_TYPES, Algorithm, ContentRange, Digest, MAX_MANIFEST_SIZE, Manifest, Reference, Repository},
};

/// One try, and all tries together. A client gets its error before its own patience ends.
const TRY_TIME: Duration = Duration::from_secs(11);
const TOTAL_TIME: Duration = Duration::from_secs(22);
pub const MAX_PAGE_SIZE: usize = 8 << 20;

/// A repository at its registry, as someone in particular sees it.
#[derive(Clone)]
pub struct Remote {
    pub upstream: Arc<Upstream>,
    pub repository: Repository,
    pub identity: Identity,
}

/// Something that a repository may hold.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Subject {
    Manifest(Reference),
    Blob(Digest),
    List(Listing),
}

/// A page of tags, or of a manifest's referrers.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Listing {
    pub referrers_of: Option<Digest>,
    /// Encoded, and without the `?`.
    pub query: String,
}

#[derive(Clone)]
pub struct Page {
    pub body: Bytes,
    /// The query that asks for the next page.
    pub next: Option<String>,
    pub filters_applied: Option<String>,
}

impl Remote {
    pub async fn manifest(&self, reference: &Reference) -> Result<Manifest, Error> {
        let subject = &Subject::Manifest(reference.clone());
        self.retrying(Backoff::BRIEF, |deadline| async move {
            let mut reply = self.request(Method::GET, subject, None, deadline).await?;
            let bytes = reply.bytes("the manifest", MAX_MANIFEST_SIZE).await?;
            self.upstream.health.bytes.inc_by(bytes.len() as u64);
            Ok(check_manifest(reference, &reply, bytes).map_err(|cause| reply.failure(cause))?)
        })
        .await
    }

    /// What a reference points at now, if the upstream says. This spends no quota.
    pub async fn resolve(&self, reference: &Reference) -> Result<Option<Digest>, Error> {
        let subject = &Subject::Manifest(reference.clone());
        let head = |deadline| self.request(Method::HEAD, subject, None, deadline);
        let reply = self.retrying(Backoff::NONE, head).await?;
        Ok(claimed_digest(&reply).filter(|_| reply.status.is_success()))
    }

    /// Confirms that the repository holds a blob, and gives its size if the upstream does.
    pub async fn blob_size(&self, digest: &Digest) -> Result<Option<u64>, Error> {
        let subject = &Subject::Blob(digest.clone());
        self.retrying(Backoff::BRIEF, |deadline| async move {
            // Some registries refuse HEAD for blobs that they serve, and some proxies drop its length.
            match self.request(Method::HEAD, subject, None, deadline).await {
                Ok(reply) if reply.status.is_success() && reply.content_length().is_some_and(|length| length > 0) => {
                    return Ok(reply.content_length());
                }
                Err(error) if matches!(error, Error::NotFound(_) | Error::Busy { .. }) || error.timed_out() => {
                    return Err(error);
                }
                _ => {}
            }
            let reply = self.request(Method::GET, subject, Some("bytes=0-0".into()), deadline).await?;
            Ok(match reply.status {
                StatusCode::RANGE_NOT_SATISFIABLE => Some(0),
                StatusCode::PARTIAL_CONTENT => reply.content_range().and_then(|range| range.size),
                _ => reply.content_length(),
            })
        })
        .await
    }

    pub async fn list(&self, listing: &Listing) -> Result<Page, Error> {
        let subject = &Subject::List(listing.clone());
        self.retrying(Backoff::BRIEF, |deadline| async move {
            let mut reply = self.request(Method::GET, subject, None, deadline).await?;
            let body = reply.bytes("the list", MAX_PAGE_SIZE).await?;
            self.upstream.health.bytes.inc_by(body.len() as u64);
            if !body.trim_ascii_start().starts_with(b"{")
                || serde_json::from_slice::<serde::de::IgnoredAny>(&body).is_err()
            {
                return Err(reply.failure("its reply is not a JSON object").into());
            }
            let links = reply.headers.get_all(header::LINK).into_iter().filter_map(|link| link.to_str().ok());
            let next = links.filter_map(next_page).next().map(str::to_owned);
            Ok(Page { body, next, filters_applied: reply.header("oci-filters-applied").map(str::to_owned) })
        })
        .await
    }

    /// Succeeds if the upstream lets this identity pull from the repository. This spends no quota.
    ///
    /// Only a manifest or the tag list is evidence: some registries are looser with blobs and referrers.
    pub async fn check(&self, subject: &Subject) -> Result<(), Error> {
        self.forget_old_token().await?;
        if let Subject::Manifest(_) = subject {
            match self.retrying(Backoff::BRIEF, |deadline| self.request(Method::HEAD, subject, None, deadline)).await {
                Ok(reply) if reply.status.is_success() => return Ok(()),
                // HEAD is not supported, or the quota for manifests is spent.
                Ok(_) | Err(Error::Busy { rate_limited: true, .. }) => {}
                Err(error) => return Err(error),
            }
        }
        self.list(&Listing { referrers_of: None, query: "n=1".into() }).await.map(drop)
    }

    /// One try. The reply is a success, a refusal of HEAD as such, or a 416 to a range.
    pub(super) async fn request(
        &self,
        method: Method,
        subject: &Subject,
        range: Option<String>,
        deadline: Instant,
    ) -> Result<Reply, Error> {
        let url = format!("{}{}/{subject}", self.upstream.api, self.repository.path());
        let uri = url.parse().map_err(|_| self.upstream.failure("the request does not make a valid URL"))?;
        let accept = matches!(subject, Subject::Manifest(_)).then_some(ACCEPTED_TYPES);
        let ask = Ask::new(method.clone(), uri, Hop::Registry).with(header::ACCEPT, accept).with(header::RANGE, range);

        let key = (method, url, self.identity.fingerprint());
        self.upstream.holds.check(&key)?;
        let answer = async { self.judge(&ask, subject, self.authorized(&ask, deadline).await?).await };
        answer.await.inspect_err(|error| self.upstream.holds.note(key, error))
    }

    pub(super) async fn judge(&self, ask: &Ask, subject: &Subject, mut reply: Reply) -> Result<Reply, Error> {
        // The anonymous quota is of no interest while an account does the pulling.
        if ask.method == Method::GET
            || !matches!(self.identity, Identity::Anonymous)
            || self.upstream.health.state().quota.is_none()
        {
            self.upstream.health.quota(&reply.headers);
        }
        let is_referrers = matches!(subject, Subject::List(Listing { referrers_of: Some(_), .. }));
        let is_absent = match reply.status.as_u16() {
            200 | 206 if !reply.is_page() => return Ok(reply),
            400 | 405 | 501 if ask.method == Method::HEAD => return Ok(reply),
            416 if ask.headers.contains_key(header::RANGE) => return Ok(reply),
            // Any web server's 404 means "no referrers API". A storage service's says nothing about the registry.
            404 => is_referrers || !(reply.is_page() || reply.elsewhere && reply.is_type("xml")),
            // Quay's answer for a subject that it does not know.
            400 => is_referrers && reply.is_type("json"),
            _ => false,
        };
        if !is_absent {
            return Err(reply.into_error().await);
        }
        let explanation = reply.explanation().await;
        let path = subject.to_string();
        let path = path.split('?').next().unwrap_or_default();
        Err(Error::NotFound(format!("{} has no {path} in {}{explanation}", self.upstream.target, self.repository)))
    }

    /// Keeps the upstream's health up to date. One client's bad login says nothing about it.
    pub(super) fn observe<T>(&self, result: Result<T, Error>) -> Result<T, Error> {
        match (&result, &self.identity) {
            (Err(Error::Offline), _) => {}
            (Ok(_) | Err(Error::NotFound(_) | Error::Refused(_)), _)
            | (Err(Error::Rejected(_)), Identity::Client(_)) => {
                self.upstream.health.worked();
            }
            (Err(error), _) => self.upstream.health.failed(error),
        }
        result
    }

    async fn retrying<T, F>(&self, mut backoff: Backoff, attempt: impl Fn(Instant) -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        let end = Instant::now() + TOTAL_TIME;
        loop {
            match self.observe(attempt(end.min(Instant::now() + TRY_TIME)).await) {
                Err(error) if Instant::now() + TRY_TIME / 2 < end => backoff.wait(error).await?,
                settled => return settled,
            }
        }
    }
}

impl Reply {
    pub(super) fn content_range(&self) -> Option<ContentRange> {
        ContentRange::parse(self.header(header::CONTENT_RANGE)?)
    }
}

/// The path below the repository.
impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Manifest(reference) => write!(f, "manifests/{reference}"),
            Self::Blob(digest) => write!(f, "blobs/{digest}"),
            Self::List(listing) => listing.fmt(f),
        }
    }
}

impl fmt::Display for Listing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.referrers_of {
            Some(digest) => write!(f, "referrers/{digest}")?,
            None => f.write_str("tags/list")?,
        }
        if self.query.is_empty() { Ok(()) } else { write!(f, "?{}", self.query) }
    }
}

/// The query of a `Link` header's `rel="next"` target.
pub fn next_page(header: &str) -> Option<&str> {
    header.split('<').skip(1).find_map(|link| {
        let (target, parameters) = link.split_once('>')?;
        let relations = parameters
            .split([';', ','])
            .filter_map(|parameter| parameter.split_once('='))
            .find(|(name, _)| name.trim().eq_ignore_ascii_case("rel"))?
            .1
            .trim();
        let is_next = relations.trim_matches('"').split(' ').any(|relation| relation.eq_ignore_ascii_case("next"));
        is_next.then(|| target.split_once('?').map(|(_, query)| query))?
    })
}

fn claimed_digest(reply: &Reply) -> Option<Digest> {
    reply.header("docker-content-digest")?.parse().ok()
}

fn check_manifest(reference: &Reference, reply: &Reply, bytes: Bytes) -> Result<Manifest, String> {
    let expected = match reference {
        Reference::Digest(digest) => Some(digest.clone()),
        Reference::Tag(_) => claimed_digest(reply),
    };
    let actual = Digest::of(expected.as_ref().map_or(Algorithm::Sha256, Digest::algorithm), &bytes);
    match expected {
        Some(expected) if expected == actual => {}
        _ if reply.is_type("prettyjws") => {
            return Err("it has only a signed schema 1 manifest, which cannot be verified".into());
        }
        Some(expected) => return Err(format!("the manifest should hash to {expected}, but hashes to {actual}")),
        // With no digest to go by, this is all that tells a manifest from a filter's JSON.
        None if !String::from_utf8_lossy(&bytes).contains("\"schemaVersion\"") => {
            return Err("its reply is not a manifest".into());
        }
        None => {}
    }
    // Storage behind a redirect may not know the type, and containerd takes text/plain for schema 1.
    let media_type =
        reply.header(header::CONTENT_TYPE).filter(|_| !reply.is_type("text/") && !reply.is_type("octet-stream"));
    Manifest::parse(actual, media_type, bytes).ok_or_else(|| "its reply is not a JSON manifest".into())
}
