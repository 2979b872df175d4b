//! Listeners, routes and replies.

mod admin;
mod api;
pub(crate) mod batch;
mod body;
mod connection;
pub(crate) mod htpasswd;
pub(crate) mod intercept;
mod listener;
mod reply;
pub(crate) mod route;
mod socket;
mod status;

use std::{
    net::SocketAddr,
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result, ensure};
pub use htpasswd::Users;
pub use listener::Role;
use tokio::sync::Semaphore;
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tracing::{info, warn};

use crate::{
    cache::Cache,
    config::Config,
    egress::Target,
    manage,
    task::blocking,
    tls::{self, Certificates},
};

const RELOAD_EVERY: Duration = Duration::from_secs(2);

type Listeners = Vec<(Role, tokio::net::TcpListener)>;

/// What every connection shares.
pub struct Server {
    pub config: Arc<Config>,
    pub cache: Arc<Cache>,
    pub certificates: Arc<Certificates>,
    /// The addresses as bound, which matters where a port is 0.
    pub addresses: Vec<(Role, SocketAddr)>,
    tls: Arc<rustls::ServerConfig>,
    users: Option<Arc<Users>>,
    images: status::Images,
    places: Arc<Semaphore>,
    connections: TaskTracker,
    draining: CancellationToken,
}

impl Server {
    /// Takes the data directory and starts to listen. Contacts nothing.
    pub async fn start(config: Arc<Config>) -> Result<Arc<Self>> {
        let (server, listeners) = blocking(move || Self::open(config)).await?;
        server.cache.start_upkeep();
        tokio::spawn(server.clone().reload_files());
        for (role, listener) in listeners {
            tokio::spawn(listener::accept(server.clone(), role, listener));
        }
        Ok(server)
    }

    /// Stops accepting, lets replies finish within the grace period, and stores what is verified.
    pub async fn stop(&self) {
        let grace = self.config.limits.shutdown_grace;
        info!("stopping; replies have {grace} to finish");
        self.draining.cancel();
        self.connections.close();
        if tokio::time::timeout(grace.0, self.connections.wait()).await.is_err() {
            warn!("ending {} connections at limits.shutdown_grace", self.connections.len());
        }
        self.cache.close().await;
    }

    /// What to run on a node, if there is a listener for it to reach over TLS.
    pub fn setup_command(&self) -> Option<String> {
        let (_, address) = self.addresses.iter().find(|(role, _)| *role == Role::Https)?;
        let host = match self.config.tls.names.iter().find(|name| !name.as_str().starts_with('*')) {
            Some(name) => name.to_string(),
            None if address.ip().is_unspecified() => rustix::system::uname().nodename().to_string_lossy().into_owned(),
            None => address.ip().to_string(),
        };
        let authority = Target { host, port: address.port(), tls: true }.authority();
        let fingerprint = tls::fingerprint(self.certificates.authority.certificate());
        Some(format!("pullthru setup containerd --url https://{authority} --ca-fingerprint {fingerprint} --write"))
    }

    fn open(config: Arc<Config>) -> Result<(Arc<Self>, Listeners)> {
        let users = Users::open(&config)?;
        let cache = Cache::open(config.clone())?;
        let certificates = Certificates::open(config.clone())?;
        let (mut listeners, mut addresses) = (Vec::new(), Vec::new());
        for role in Role::ALL {
            let Some(address) = role.address(&config.listen) else { continue };
            let listener =
                listener::bind(address).with_context(|| format!("listen.{role}: cannot listen on {address}"))?;
            addresses.push((role, SocketAddr::new(address.ip(), listener.local_addr()?.port())));
            listeners.push((role, listener));
        }
        let serves_images = addresses.iter().any(|(role, _)| *role != Role::Admin);
        ensure!(serves_images, "listen.https, listen.http and listen.intercept are all off; set one");
        if let Err(error) = manage::listen(cache.clone()) {
            warn!(
                "commands such as ls and warm cannot reach this server, since {} takes no socket: {error}",
                config.data_dir
            );
        }
        let server = Self {
            tls: certificates.server_config(),
            users: users.map(Arc::new),
            images: status::Images::default(),
            places: Arc::new(Semaphore::new(config.limits.connections)),
            connections: TaskTracker::new(),
            draining: CancellationToken::new(),
            config,
            cache,
            certificates,
            addresses,
        };
        Ok((Arc::new(server), listeners))
    }

    async fn reload_files(self: Arc<Self>) {
        while self.draining.run_until_cancelled(tokio::time::sleep(RELOAD_EVERY)).await.is_some() {
            let server = self.clone();
            blocking(move || {
                server.certificates.refresh(SystemTime::now());
                server.users.iter().for_each(|users| users.refresh());
            })
            .await;
        }
    }
}
