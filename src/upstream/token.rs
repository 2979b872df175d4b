//! Answers a registry's challenges, sharing tokens between everyone with the same login.

use std::{sync::Arc, time::Duration};

use arc_swap::ArcSwapOption;
use hyper::{Method, StatusCode, Uri, header};
use quick_cache::{Weighter, sync::Cache};
use tokio::time::{Instant, timeout_at};

use super::{
    Challenge, Error, Fingerprint, Identity, Login, Remote,
    exchange::{self, Ask, Reply},
    login::Secret,
};
use crate::{
    egress::{Hop, Target},
    oci::Repository,
    task::Flights,
};

const MAX_TOKEN_REPLY: usize = 128 << 10;
const DEFAULT_LIFETIME: u64 = 60;
const MAX_LIFETIME: u64 = 3600;
const PROVES_ACCESS_FOR: Duration = Duration::from_secs(30);
const PATIENCE: Duration = Duration::from_secs(20);

pub struct Tokens {
    /// Saves every repository but the first the round trip that provokes a challenge.
    last_challenge: ArcSwapOption<Challenge>,
    valid: Cache<Key, Arc<Token>, ByLength>,
    requests: Flights<(Key, Option<String>), Result<Arc<Token>, Error>>,
}

type Key = (Repository, Fingerprint);

struct Token {
    /// The whole `Authorization` value.
    header: String,
    /// What it answers, scope included.
    challenge: Challenge,
    issued: Instant,
    lifetime: Duration,
}

#[derive(Clone)]
struct ByLength;

impl Tokens {
    pub fn new() -> Self {
        Self {
            last_challenge: None.into(),
            valid: Cache::with_weighter(1024, 8 << 20, ByLength),
            requests: Flights::new(4096, Duration::from_secs(5)),
        }
    }
}

impl Remote {
    /// Sends a request to the registry, and again with a new token if it asks for one.
    ///
    /// A 401 or 403 from the registry itself comes back only when it is not its verdict.
    pub(super) async fn authorized(&self, ask: &Ask, deadline: Instant) -> Result<Reply, Error> {
        let (tokens, started) = (&self.upstream.tokens, Instant::now());
        let login = self.login().await?;
        let key = self.token_key(login.as_deref());
        let mut token = match (tokens.valid.get(&key), tokens.last_challenge.load_full()) {
            (Some(token), _) if token.issued.elapsed() < token.lifetime => Some(token),
            (Some(expired), _) => self.answer(&expired.challenge, &login, &key, deadline).await?,
            // Only a guess, so when it fails the registry is asked what it wants.
            (None, Some(guess)) => match self.answer(&guess, &login, &key, deadline).await {
                Err(error) if !error.timed_out() => None,
                answered => answered?,
            },
            (None, None) => None,
        };
        let mut renewals = 0;
        loop {
            let ask = ask.clone().with(header::AUTHORIZATION, token.as_ref().map(|token| &token.header));
            let mut reply = self.upstream.exchange(ask, deadline).await?;
            let challenge =
                Challenge::of(&reply.headers).filter(|_| reply.status == StatusCode::UNAUTHORIZED && !reply.elsewhere);
            let Some(challenge) = challenge else {
                let is_refusal = matches!(reply.status.as_u16(), 401 | 403) && !reply.elsewhere;
                // Without a token or a registry's JSON, a 403 is as likely a filter's.
                if is_refusal
                    && !reply.is_page()
                    && (reply.is_type("json") || token.is_some() && !reply.is_type("text/"))
                {
                    return Err(self.refusal(&mut reply).await);
                }
                return Ok(reply);
            };
            tokens.last_challenge.store(Some(Arc::new(challenge.without_scope())));
            let lacks_access =
                reply.header(header::WWW_AUTHENTICATE).is_some_and(|value| value.contains("insufficient_scope"));
            let was_fresh = token
                .as_ref()
                .is_some_and(|token| token.issued >= started && token.challenge == self.scoped(&challenge));
            if was_fresh && challenge == Challenge::Basic {
                return Err(self.rejection(&reply));
            }
            if was_fresh && lacks_access || renewals == 2 {
                return Err(self.refusal(&mut reply).await);
            }
            // Someone else may have replaced it already, and theirs is worth a try.
            tokens.valid.remove_if(&key, |known| token.as_ref().is_some_and(|token| Arc::ptr_eq(known, token)));
            token = match tokens.valid.get(&key).filter(|newer| newer.issued >= started) {
                Some(newer) => Some(newer),
                None => self.answer(&challenge, &login, &key, deadline).await?,
            };
            if token.is_none() {
                return Err(self.refusal(&mut reply).await);
            }
            reply.discard().await;
            renewals += 1;
        }
    }

    /// A token carries the access that its holder had when it was issued, so an old one proves nothing.
    pub(super) async fn forget_old_token(&self) -> Result<(), Error> {
        let key = self.token_key(self.login().await?.as_deref());
        self.upstream.tokens.valid.remove_if(&key, |token| token.issued.elapsed() > PROVES_ACCESS_FOR);
        Ok(())
    }

    fn token_key(&self, login: Option<&Login>) -> Key {
        (self.repository.clone(), login.map(|login| login.fingerprint).unwrap_or_default())
    }

    async fn login(&self) -> Result<Option<Arc<Login>>, Error> {
        match &self.identity {
            _ if self.upstream.offline => Err(Error::Offline),
            Identity::Anonymous => Ok(None),
            Identity::Client(login) => Ok(Some(login.clone())),
            Identity::Account(keychain) => keychain
                .login(&self.repository)
                .await
                .map_err(|cause| self.upstream.dialer().error(&self.upstream.target, Hop::Token, cause).into()),
        }
    }

    /// `None` if we have nothing that could satisfy the challenge.
    async fn answer(
        &self,
        challenge: &Challenge,
        login: &Option<Arc<Login>>,
        key: &Key,
        deadline: Instant,
    ) -> Result<Option<Arc<Token>>, Error> {
        let challenge = self.scoped(challenge);
        let Challenge::Bearer { realm, scope, .. } = &challenge else {
            let header = login.as_ref().and_then(|login| login.basic());
            return Ok(header.map(|header| {
                Arc::new(Token { header, challenge, issued: Instant::now(), lifetime: Duration::ZERO })
            }));
        };
        let realm = self.realm(realm)?;
        let silence = self.upstream.dialer().error(&Target::of(&realm), Hop::Token, "no answer in time").timed_out();
        let flight = self.upstream.tokens.requests.join((key.clone(), scope.clone()), || {
            let (remote, challenge, login, key) = (self.clone(), challenge.clone(), login.clone(), key.clone());
            async move {
                let token = Arc::new(remote.request_token(realm, challenge, login.as_deref()).await?);
                remote.upstream.tokens.valid.insert(key, token.clone());
                Ok(token)
            }
        });
        let flight = flight.ok_or_else(|| self.upstream.failure("too many token requests are running"))?;
        timeout_at(deadline, flight.answer()).await.ok().flatten().ok_or(silence)?.map(Some)
    }

    fn realm(&self, realm: &str) -> Result<Uri, Error> {
        let uri = self.upstream.api.parse().ok().and_then(|api| exchange::resolve(&api, realm));
        let uri = uri.ok_or_else(|| self.upstream.failure("its challenge names no usable token service"))?;
        if self.upstream.target.tls && !Target::of(&uri).tls {
            return Err(self.upstream.failure("its token service uses plain http, which is refused").into());
        }
        Ok(uri)
    }

    fn scoped(&self, challenge: &Challenge) -> Challenge {
        let mut challenge = challenge.clone();
        if let Challenge::Bearer { scope, .. } = &mut challenge {
            scope.get_or_insert_with(|| format!("repository:{}:pull", self.repository.path()));
        }
        challenge
    }

    async fn request_token(&self, realm: Uri, challenge: Challenge, login: Option<&Login>) -> Result<Token, Error> {
        let ask = token_request(realm, &challenge, login)
            .ok_or_else(|| self.upstream.failure("its challenge is too long"))?;
        let mut reply = self.upstream.exchange(ask, Instant::now() + PATIENCE).await?;
        // Anything else may be a filter's refusal, which says nothing about the repository.
        let is_verdict = reply.is_type("json") || Challenge::of(&reply.headers).is_some();
        match reply.status.as_u16() {
            200..=299 if !reply.is_page() => {}
            400 | 401 if login.is_some() && !reply.is_page() => return Err(self.rejection(&reply)),
            401 | 403 if is_verdict && login.is_some() => return Err(self.rejection(&reply)),
            401 | 403 if is_verdict => return Err(self.refusal(&mut reply).await),
            _ => return Err(reply.into_error().await),
        }
        let body = reply.bytes("the token", MAX_TOKEN_REPLY).await?;
        let json: serde_json::Value = serde_json::from_slice(&body).unwrap_or_default();
        let is_usable = |token: &&str| !token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic());
        let token = ["token", "access_token"].iter().find_map(|key| json[key].as_str().filter(is_usable));
        let token = token.ok_or_else(|| reply.failure("its reply holds no token"))?;
        let seconds = json["expires_in"].as_u64().unwrap_or(DEFAULT_LIFETIME).min(MAX_LIFETIME);
        // Renewed a little early, so that it does not expire on the way.
        let lifetime = Duration::from_secs(seconds).mul_f32(0.9);
        Ok(Token { header: format!("Bearer {token}"), challenge, issued: Instant::now(), lifetime })
    }

    async fn refusal(&self, reply: &mut Reply) -> Error {
        let (Self { upstream, repository, .. }, status) = (self, reply.status);
        let explanation = reply.explanation().await;
        Error::Refused(format!(
            "{} answered {status}{explanation}: {repository} does not exist, or is private",
            upstream.target
        ))
    }

    fn rejection(&self, reply: &Reply) -> Error {
        let whose = match self.identity {
            Identity::Client(_) => "your login".to_owned(),
            _ => format!("the login for {} in access.credentials_file", self.upstream.registry),
        };
        Error::Rejected(Box::new(reply.failure(format!("it rejected {whose} ({})", reply.status))))
    }
}

fn token_request(realm: Uri, challenge: &Challenge, login: Option<&Login>) -> Option<Ask> {
    let Challenge::Bearer { service, scope, .. } = challenge else { return None };
    let mut form = form_urlencoded::Serializer::new(String::new());
    form.extend_pairs(service.iter().map(|service| ("service", service)));
    if let Some(Secret::IdentityToken(token)) = login.map(|login| &login.secret) {
        form.extend_pairs(scope.iter().map(|scope| ("scope", scope)));
        form.extend_pairs([("grant_type", "refresh_token"), ("client_id", "pullthru"), ("refresh_token", token)]);
        let ask = Ask::new(Method::POST, realm, Hop::Token)
            .with(header::CONTENT_TYPE, Some("application/x-www-form-urlencoded"));
        return Some(Ask { body: form.finish().into(), ..ask });
    }
    form.extend_pairs(scope.iter().flat_map(|scopes| scopes.split_whitespace()).map(|scope| ("scope", scope)));
    let joint = if realm.query().is_some() { '&' } else { '?' };
    let uri = format!("{realm}{joint}{}", form.finish()).parse().ok()?;
    Some(Ask::new(Method::GET, uri, Hop::Token).with(header::AUTHORIZATION, login.and_then(Login::basic)))
}

impl Weighter<Key, Arc<Token>> for ByLength {
    fn weight(&self, _: &Key, token: &Arc<Token>) -> u64 {
        token.header.len() as u64 + 1024
    }
}
