use std::{convert::Infallible, sync::Arc, time::Duration};

use hyper::{Response, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use rustls::{ClientConfig, RootCertStore, ServerConfig, crypto::aws_lc_rs};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex},
    time::{sleep, timeout},
};
use tokio_rustls::{TlsAcceptor, TlsConnector, client, server};

use super::block_on;
use crate::server::batch;

const SOCKET_BUFFER: usize = 2 << 10;
const PAUSE: Duration = Duration::from_secs(1);

async fn connect() -> (client::TlsStream<DuplexStream>, server::TlsStream<DuplexStream>) {
    let identity = rcgen::generate_simple_self_signed(["mirror.test".into()]).unwrap();
    let (provider, mut roots) = (Arc::new(aws_lc_rs::default_provider()), RootCertStore::empty());
    roots.add(identity.cert.der().clone()).unwrap();
    let client = ClientConfig::builder_with_provider(provider.clone()).with_safe_default_protocol_versions().unwrap();
    let client = TlsConnector::from(Arc::new(client.with_root_certificates(roots).with_no_client_auth()));
    let server = ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions().unwrap();
    let server = server.with_no_client_auth().with_single_cert(vec![identity.cert.into()], identity.signing_key.into());
    let (near, far) = duplex(SOCKET_BUFFER);
    let server = TlsAcceptor::from(Arc::new(server.unwrap())).accept(far);
    tokio::try_join!(client.connect("mirror.test".try_into().unwrap(), near), server).unwrap()
}

#[test]
fn a_held_reply_that_does_not_fit_the_socket_follows_as_the_client_reads() {
    let body = "x".repeat(3 * SOCKET_BUFFER);
    block_on(async {
        let ((mut client, server), served) = (connect().await, body.clone());
        let service = service_fn(move |_| std::future::ready(Ok::<_, Infallible>(Response::new(served.clone()))));
        tokio::spawn(batch::serve(server, async |stream| {
            http1::Builder::new().serve_connection(TokioIo::new(stream), service).await.unwrap();
        }));
        client.write_all(b"GET / HTTP/1.1\r\n\r\n").await.unwrap();
        sleep(PAUSE).await;
        let mut reply = Vec::new();
        while !reply.ends_with(body.as_bytes()) {
            let read = timeout(PAUSE, client.read_buf(&mut reply)).await.expect("the reply stalled");
            assert_ne!(read.unwrap(), 0);
        }
    });
}
