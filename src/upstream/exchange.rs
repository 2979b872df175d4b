//! One request followed through its redirects, and what its reply amounts to.

use std::time::{Duration, SystemTime};

use bytes::{Bytes, BytesMut};
use http_body_util::{BodyExt, Full};
use hyper::{
    HeaderMap, Method, Request, StatusCode, Uri,
    body::Incoming,
    header::{self, HeaderName},
};
use tokio::time::{Instant, timeout_at};

use super::{Error, Upstream};
use crate::{
    egress::{self, Hop, Target},
    text,
};

const MAX_REDIRECTS: usize = 10;
const MAX_ERROR_BODY: usize = 16 << 10;
/// For a body that is read whole: how long it may pause, and how long it may take.
const BODY_STALL: Duration = Duration::from_secs(10);
const BODY_TIME: Duration = Duration::from_secs(300);

#[derive(Clone)]
pub struct Ask {
    pub method: Method,
    pub uri: Uri,
    pub headers: HeaderMap,
    pub body: Bytes,
    pub hop: Hop,
}

pub struct Reply {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Incoming,
    /// Where the redirects ended. It may be signed, so it is never shown.
    pub uri: Uri,
    /// Whether that is another host than the one asked.
    pub elsewhere: bool,
    /// An error about the host that answered, lacking only its cause.
    pub blame: egress::Error,
}

impl Ask {
    pub fn new(method: Method, uri: Uri, hop: Hop) -> Self {
        Self { method, uri, headers: HeaderMap::new(), body: Bytes::new(), hop }
    }

    /// A value that no header can carry is left out, and the upstream then says what it misses.
    pub fn with(mut self, name: HeaderName, value: Option<impl AsRef<str>>) -> Self {
        self.headers.extend(value.and_then(|value| Some((name, value.as_ref().parse().ok()?))));
        self
    }
}

impl Upstream {
    /// Credentials stay with the host that they were meant for, and https is never left for http.
    pub(super) async fn exchange(&self, mut ask: Ask, deadline: Instant) -> Result<Reply, Error> {
        if self.offline {
            return Err(Error::Offline);
        }
        let asked = Target::of(&ask.uri);
        for _ in 0..=MAX_REDIRECTS {
            let target = Target::of(&ask.uri);
            let mut reply = self.send(&ask, &target, deadline).await?;
            reply.elsewhere = target != asked;
            if !matches!(reply.status.as_u16(), 301..=303 | 307 | 308) {
                return Ok(reply);
            }
            let location = reply.header(header::LOCATION).and_then(|location| resolve(&ask.uri, location));
            ask.uri = location
                .ok_or_else(|| reply.failure(format!("it answered {} with no usable Location", reply.status)))?;
            let next = Target::of(&ask.uri);
            if target.tls && !next.tls {
                return Err(reply.failure(format!("it redirected to {next} over plain http, which is refused")).into());
            }
            if next != asked {
                ask.headers.remove(header::AUTHORIZATION);
                ask.body.clear();
                ask.hop = if ask.hop == Hop::Token { Hop::Token } else { Hop::Cdn };
            }
            reply.discard().await;
        }
        Err(self.dialer().error(&asked, ask.hop, format!("it redirected more than {MAX_REDIRECTS} times")).into())
    }

    async fn send(&self, ask: &Ask, target: &Target, deadline: Instant) -> Result<Reply, Error> {
        let mut request = Request::new(Full::new(ask.body.clone()));
        *request.method_mut() = ask.method.clone();
        *request.uri_mut() = ask.uri.clone();
        *request.headers_mut() = ask.headers.clone();
        self.health.sending(ask.hop, target);
        let patience = deadline.saturating_duration_since(Instant::now());
        let (head, body) = self.client.send(request, ask.hop, patience).await?.into_parts();
        self.health.answered(&head.headers);

        if head.status == StatusCode::PROXY_AUTHENTICATION_REQUIRED {
            let challenges = head.headers.get_all(header::PROXY_AUTHENTICATE).into_iter().map(AsRef::as_ref);
            let sent_login = self.dialer().router.route(target).proxy.is_some_and(|proxy| proxy.login.is_some());
            let cause = egress::describe_refusal(head.status, challenges, sent_login);
            return Err(self.dialer().error(target, Hop::Proxy, cause).into());
        }
        let blame = self.dialer().error(target, ask.hop, "");
        Ok(Reply { status: head.status, headers: head.headers, body, uri: ask.uri.clone(), elsewhere: false, blame })
    }
}

impl Reply {
    pub fn header(&self, name: impl header::AsHeaderName) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    pub fn content_length(&self) -> Option<u64> {
        self.header(header::CONTENT_LENGTH)?.parse().ok()
    }

    pub fn is_type(&self, fragment: &str) -> bool {
        self.header(header::CONTENT_TYPE).is_some_and(|name| name.to_ascii_lowercase().contains(fragment))
    }

    /// Registries do not answer in HTML; filters and captive portals do.
    pub fn is_page(&self) -> bool {
        self.is_type("html") && !self.headers.contains_key("docker-content-digest")
    }

    pub fn failure(&self, cause: impl Into<String>) -> egress::Error {
        egress::Error { cause: cause.into(), ..self.blame.clone() }
    }

    /// The whole body, if it is at most `limit` bytes of `what`.
    pub async fn bytes(&mut self, what: &str, limit: usize) -> Result<Bytes, egress::Error> {
        let too_large = self.failure(format!("{what} is larger than the limit of {}", text::size(limit as u64)));
        if self.content_length().is_some_and(|length| length > limit as u64) {
            return Err(too_large);
        }
        let (mut bytes, end) = (BytesMut::new(), Instant::now() + BODY_TIME);
        while let Some(chunk) = self.chunk(end.min(Instant::now() + BODY_STALL)).await? {
            if bytes.len() + chunk.len() > limit {
                return Err(too_large);
            }
            bytes.extend_from_slice(&chunk);
        }
        // A copy, so that what is cached holds no spare capacity.
        Ok(Bytes::copy_from_slice(&bytes))
    }

    /// The next piece of the body. Safe to cancel.
    pub async fn chunk(&mut self, deadline: Instant) -> Result<Option<Bytes>, egress::Error> {
        match timeout_at(deadline, self.body.frame()).await {
            Ok(Some(Ok(frame))) => Ok(Some(frame.into_data().unwrap_or_default())),
            Ok(None) => Ok(None),
            Ok(Some(Err(error))) => {
                Err(self.failure(format!("the transfer was cut: {}", text::root_cause(&error))).transient())
            }
            Err(_) => Err(self.failure("the transfer stalled").timed_out()),
        }
    }

    /// Reads a short body out, so that its connection can be used again.
    pub async fn discard(mut self) {
        self.short_body().await;
    }

    /// The error for a reply that is not the content asked for, nor a registry's verdict on it.
    pub async fn into_error(mut self) -> Error {
        let status = self.status;
        if self.is_page() && !status.is_server_error() && status != StatusCode::TOO_MANY_REQUESTS {
            let cause = format!(
                "it answered {status} with a web page, probably a proxy's block page. Ask for this host to be allowed"
            );
            return self.failure(cause).into();
        }
        let explanation = self.explanation().await;
        let failure = self.failure(format!("it answered {status}{explanation}"));
        let retry_after = self.header(header::RETRY_AFTER).and_then(retry_after);
        match status.as_u16() {
            code @ (429 | 500..) => {
                Error::Busy { failure: Box::new(failure.transient()), rate_limited: code == 429, retry_after }
            }
            408 => failure.transient().into(),
            // A signed link may have expired on the way; the registry gives a new one.
            401 | 403 if self.elsewhere => failure.transient().into(),
            _ => failure.into(),
        }
    }

    /// The registry's own words, in brackets. Other bodies are not quoted: storage services echo signatures.
    pub async fn explanation(&mut self) -> String {
        let json = serde_json::from_slice::<serde_json::Value>(&self.short_body().await).unwrap_or_default();
        let message = json["errors"][0]["message"].as_str().filter(|_| self.blame.hop == Hop::Registry);
        message.map(|message| format!(" ({})", text::excerpt(message, 200))).unwrap_or_default()
    }

    async fn short_body(&mut self) -> Bytes {
        let body = tokio::time::timeout(Duration::from_secs(1), self.bytes("an error", MAX_ERROR_BODY));
        body.await.ok().and_then(Result::ok).unwrap_or_default()
    }
}

/// Where `location` leads from `base`. Signed links break when re-encoded, so whatever can stay as it is does.
pub fn resolve(base: &Uri, location: &str) -> Option<Uri> {
    let (scheme, authority) = (base.scheme_str()?, base.authority()?);
    let verbatim = match location.as_bytes() {
        [b'/', b'/', ..] => format!("{scheme}:{location}"),
        [b'/', ..] => format!("{scheme}://{authority}{location}"),
        _ => location.to_owned(),
    };
    let is_usable = |uri: &Uri| {
        matches!(uri.scheme_str(), Some("http" | "https"))
            && uri.authority().is_some_and(|authority| {
                let after_host =
                    authority.as_str().strip_prefix(authority.host()).filter(|_| !authority.as_str().contains('@'));
                !authority.host().is_empty()
                    && after_host.is_some_and(|port| matches!(port, "" | ":") || authority.port_u16().is_some())
            })
    };
    let joined = || url::Url::parse(&base.to_string()).ok()?.join(location).ok()?.as_str().parse().ok();
    verbatim.parse().ok().filter(is_usable).or_else(|| joined().filter(is_usable))
}

/// `Retry-After`, as seconds or as a date.
pub fn retry_after(header: &str) -> Option<Duration> {
    let until = |date: SystemTime| date.duration_since(SystemTime::now()).unwrap_or_default();
    let seconds = header.trim().parse::<u32>().ok().map(|seconds| Duration::from_secs(seconds.into()));
    seconds.or_else(|| httpdate::parse_http_date(header).ok().map(until))
}
