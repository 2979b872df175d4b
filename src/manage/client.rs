//! The command's end of a session. It blocks, and runs on the main thread.

use std::{
    io::{self, BufReader, Read, Write},
    os::unix::{fs::MetadataExt, net::UnixStream},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use tokio::runtime::Handle;

use super::{
    Event, Request, session,
    wire::{Frame, at_socket},
};
use crate::{cache::Cache, config::Config, store::InUse, text};

/// A server holds the directory for a moment before it listens, and after it has stopped.
const STARTUP_PATIENCE: Duration = Duration::from_secs(10);

pub struct Session {
    stream: UnixStream,
    /// Set when no server is running, and this process owns the store.
    own: Option<(Arc<Cache>, Handle)>,
}

impl Session {
    pub fn open(config: &Arc<Config>, runtime: &Handle) -> Result<Self> {
        let started = Instant::now();
        loop {
            match at_socket(&config.data_dir, |path| UnixStream::connect(path)) {
                Ok(stream) => return Ok(Self { stream, own: None }),
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                    bail!("this user may not manage {}; run the command as its owner", config.data_dir)
                }
                Err(_) => {}
            }
            match Self::open_store(config, runtime) {
                Err(error) if error.is::<InUse>() && started.elapsed() < STARTUP_PATIENCE => {
                    std::thread::sleep(Duration::from_millis(100))
                }
                opened => return opened,
            }
        }
    }

    /// Sends a request and any archive after it, then hands over the events and an exported archive.
    pub fn run(
        self,
        request: &Request,
        upload: Option<&mut (dyn Read + Send)>,
        download: &mut dyn Write,
        on_event: &mut dyn FnMut(Event) -> Result<()>,
    ) -> Result<()> {
        self.check_cap(request)?;
        let request = Frame::json(request)?.encode();
        let result = std::thread::scope(|scope| {
            // Beside the reading, since events come while the archive is still going out.
            let sending = scope.spawn(|| {
                let sent = (&self.stream)
                    .write_all(&request)
                    .and_then(|()| upload.map_or(Ok(0), |upload| io::copy(upload, &mut &self.stream)));
                let _ = self.stream.shutdown(std::net::Shutdown::Write);
                sent
            });
            let received = self.receive(download, on_event);
            let _ = self.stream.shutdown(std::net::Shutdown::Both);
            drop(sending.join());
            received
        });
        if let Some((cache, runtime)) = self.own {
            runtime.block_on(cache.close());
        }
        result
    }

    /// A cache that is over the cap was filled under another, and the first byte added would evict the difference.
    fn check_cap(&self, request: &Request) -> Result<()> {
        let (Some((cache, _)), Request::Warm { .. } | Request::Pin(_) | Request::Import { .. }) = (&self.own, request)
        else {
            return Ok(());
        };
        let (used, cap) = (cache.store.used(), cache.store.max_size());
        ensure!(
            used <= cap,
            "the cache holds {}, more than this command's cache.max_size ({}); give it the server's --config, or start the server",
            text::size(used),
            text::size(cap)
        );
        Ok(())
    }

    fn open_store(config: &Arc<Config>, runtime: &Handle) -> Result<Self> {
        let owner = std::fs::metadata(config.data_dir.join("format")).map(|file| file.uid());
        ensure!(
            owner.ok().is_none_or(|owner| owner == rustix::process::geteuid().as_raw()),
            "{} belongs to another user, whose server could not read what this command writes; run it as that user",
            config.data_dir
        );
        let _context = runtime.enter();
        let cache = Cache::open(config.clone())?;
        let (stream, theirs) = UnixStream::pair()?;
        runtime.spawn(session::serve(cache.clone(), theirs));
        Ok(Self { stream, own: Some((cache, runtime.clone())) })
    }

    fn receive(&self, download: &mut dyn Write, on_event: &mut dyn FnMut(Event) -> Result<()>) -> Result<()> {
        let mut frames = BufReader::new(&self.stream);
        loop {
            match Frame::read(&mut frames).ok().context("the server stopped before the command was done")? {
                Frame::Archive(bytes) => download.write_all(&bytes).context("cannot write the archive")?,
                Frame::Json(json) => {
                    match serde_json::from_slice(&json).context("the server is another release of pullthru")? {
                        Event::End { error: None } => return Ok(()),
                        Event::End { error: Some(error) } => bail!(error),
                        event => on_event(event)?,
                    }
                }
            }
        }
    }
}
