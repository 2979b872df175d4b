//! One client's connection: its handshake, its HTTP, and the timeouts that end it.

use std::{
    net::IpAddr,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::FutureExt;
use hyper::{Request, Response, body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    sync::OwnedSemaphorePermit,
    time::{Instant, sleep, timeout},
};
use tokio_rustls::TlsAcceptor;
use tracing::debug;

use super::{Role, Server, admin, api, batch, body::Body, intercept, socket::Socket};
use crate::metrics::METRICS;

/// Limits a request's head, and how much of a reply hyper takes before the socket has.
pub const MAX_HEAD: usize = 32 << 10;
const MAX_STREAMS: u32 = 128;

/// What a connection's requests share.
pub struct Client {
    /// As text, since that is how every request logs it.
    pub address: String,
    /// The CONNECT that this connection came through.
    pub intercepted: Option<intercept::Intercepted>,
    /// Requests whose replies have not ended.
    requests: AtomicUsize,
    /// Those that are waiting for us rather than for the client.
    waiting: AtomicUsize,
    moved: AtomicBool,
}

/// Counts towards one of a client's numbers while it lives.
pub struct Counted(Arc<Client>, fn(&Client) -> &AtomicUsize);

pub async fn serve(server: Arc<Server>, role: Role, stream: TcpStream, address: IpAddr, _place: OwnedSemaphorePermit) {
    METRICS.connections.inc();
    let client = Client::new(address, None);
    match role {
        Role::Https => serve_tls(&server, server.tls.clone(), Socket(stream), client).await,
        Role::Intercept => Box::pin(intercept::serve(&server, stream, address)).await,
        Role::Http => Box::pin(serve_http(&server, stream, client, api::handle)).await,
        Role::Admin => Box::pin(serve_http(&server, stream, client, admin::handle)).await,
    }
    METRICS.connections.dec();
}

pub async fn serve_tls<S>(server: &Arc<Server>, tls: Arc<rustls::ServerConfig>, stream: S, client: Client)
where
    S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
{
    let handshake = timeout(server.config.limits.handshake_timeout.0, TlsAcceptor::from(tls).accept(stream));
    match server.draining.run_until_cancelled(handshake).await {
        Some(Ok(Ok(stream))) => batch::serve(stream, |stream| serve_http(server, stream, client, api::handle)).await,
        Some(Ok(Err(error))) => debug!(client = %client.address, "the TLS handshake failed: {error}"),
        Some(Err(_)) | None => {}
    }
}

async fn serve_http<S, F>(
    server: &Arc<Server>,
    stream: S,
    client: Client,
    handle: fn(Arc<Server>, Arc<Client>, Request<Incoming>) -> F,
) where
    S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    F: Future<Output = Response<Body>> + Send + 'static,
{
    let client = Arc::new(client);
    let service = service_fn(|request| handle(server.clone(), client.clone(), request).never_error());
    let mut builder = auto::Builder::new(TokioExecutor::new());
    builder.http1().max_buf_size(MAX_HEAD).header_read_timeout(None);
    builder
        .http2()
        .max_concurrent_streams(MAX_STREAMS)
        .max_header_list_size(MAX_HEAD as u32)
        .max_send_buf_size(MAX_HEAD);
    let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), service));

    let limits = &server.config.limits;
    // One that gets this far during a shutdown, as probes do, has a request on its way.
    let came_late = server.draining.is_cancelled();
    let mut silence = pin!(client.falls_silent(limits.idle_timeout.0, limits.stuck_timeout.0));
    tokio::select! {
        biased;
        _ = connection.as_mut() => return,
        () = silence.as_mut() => return,
        () = server.draining.cancelled(), if !came_late => connection.as_mut().graceful_shutdown(),
    }
    tokio::select! {
        _ = connection => {}
        () = silence => {}
    }
}

impl Client {
    pub fn new(address: IpAddr, intercepted: Option<intercept::Intercepted>) -> Self {
        Self { address: address.to_string(), intercepted, requests: 0.into(), waiting: 0.into(), moved: false.into() }
    }

    pub fn request(self: &Arc<Self>) -> Counted {
        Counted::new(self, |client| &client.requests)
    }

    pub fn waiting(self: &Arc<Self>) -> Counted {
        Counted::new(self, |client| &client.waiting)
    }

    pub fn note_progress(&self) {
        self.moved.store(true, Relaxed);
    }

    /// Resolves when the client has sent no request, or taken no bytes of a reply, for too long.
    ///
    /// One slow timer for the connection costs far less than one for each read and write.
    async fn falls_silent(&self, idle: Duration, stuck: Duration) {
        let mut since = Instant::now();
        loop {
            sleep(idle.min(stuck) / 4).await;
            if self.moved.swap(false, Relaxed) || self.waiting.load(Relaxed) > 0 {
                since = Instant::now();
            } else if since.elapsed() >= if self.requests.load(Relaxed) > 0 { stuck } else { idle } {
                return;
            }
        }
    }
}

impl Counted {
    fn new(client: &Arc<Client>, count: fn(&Client) -> &AtomicUsize) -> Self {
        count(client).fetch_add(1, Relaxed);
        Self(client.clone(), count)
    }

    pub fn client(&self) -> &Arc<Client> {
        &self.0
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.1(&self.0).fetch_sub(1, Relaxed);
        self.0.note_progress();
    }
}
