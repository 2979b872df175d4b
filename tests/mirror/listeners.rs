//! The protocols and addresses that clients come by.

use std::sync::Arc;

use futures_util::future::join_all;
use http_body_util::{BodyExt, Empty};
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio_rustls::TlsConnector;

use crate::support::*;

#[tokio::test]
async fn http2_carries_a_whole_pull_on_one_connection() {
    let site = Site::new();
    let image = site.quay.push_image(APP, "latest", Image::of_sizes(&[3 * MIB, MIB, 1]));
    let corrupt = site.quay.blob(APP, 100 * KIB);
    let mirror = site.serve();
    let mut tls = rustls::ClientConfig::clone(mirror.tls.as_ref().unwrap());
    tls.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    let socket = tokio::net::TcpStream::connect(mirror.address).await.unwrap();
    let stream = TlsConnector::from(Arc::new(tls)).connect("quay.io".try_into().unwrap(), socket).await.unwrap();
    assert_eq!(stream.get_ref().1.alpn_protocol(), Some(&b"h2"[..]));
    let (sender, connection) = http2::handshake(TokioExecutor::new(), TokioIo::new(stream)).await.unwrap();
    tokio::spawn(connection);

    let ask = async |method: &str, content: &Content| {
        let request = hyper::Request::builder().method(method).uri(format!("https://quay.io{}", content.at(APP)));
        let reply = sender.clone().send_request(request.body(Empty::<&[u8]>::new()).unwrap()).await.ok()?;
        let length: usize = reply.headers()["content-length"].to_str().unwrap().parse().unwrap();
        Some((length, reply.collect().await.ok()?.to_bytes()))
    };
    let pull = async {
        site.quay.once(BlobGet, |_, reply| reply.corrupt());
        assert!(ask("GET", &corrupt).await.is_none(), "a corrupt blob's stream must be reset");
        let parts = image.blobs().chain([&image.manifest]);
        join_all(parts.map(async |part| {
            assert!(ask("GET", part).await == Some((part.size(), part.bytes.clone())));
            assert_eq!(ask("HEAD", part).await, Some((part.size(), "".into())));
        }))
        .await
    };
    tokio::time::timeout(DEADLINE, pull).await.unwrap();
}

#[test]
fn one_http1_connection_serves_errors_heads_and_bodies_in_turn() {
    let site = Site::new();
    let (blob, mirror) = (site.hub.blob(APP, 100 * KIB), site.serve());
    let mut connection = mirror.connect().unwrap();
    for _ in 0..2 {
        connection.request("HEAD", &tag(APP, "absent")).unwrap().assert_status(404);
        connection.request("HEAD", &blob.at(APP)).unwrap().assert_status(200);
        connection.request("GET", &blob.at(APP)).unwrap().assert_is(&blob);
    }
}

#[test]
fn pipelined_requests_are_answered_in_order_up_to_a_malformed_one() {
    let site = Site::new();
    let (small, large, mirror) = (site.hub.blob(APP, KIB), site.hub.blob(APP, 8 * MIB), site.serve());
    let (blobs, mut connection) = ([&small, &large, &small, &small], mirror.connect().unwrap());
    for blob in blobs {
        connection.send("GET", &blob.at(APP)).unwrap();
    }
    connection.send("GET", "/two words").unwrap();
    for blob in blobs {
        connection.reply("GET").unwrap().assert_is(blob);
    }
    connection.reply("GET").unwrap().assert_status(400);
    connection.assert_closes();
}

#[test]
fn ipv6_loopback_is_served_and_certified() {
    let site = Site::with("listen.https = '[::1]:0'");
    let (image, mirror) = (site.hub.image(APP), site.serve());
    assert!(mirror.address.is_ipv6());
    mirror.addressing("::1").pull(APP, &image);
}

#[test]
fn the_plain_listener_serves_the_same_cache_and_the_ca() {
    let site = Site::with("listen.http = '127.0.0.1:0'");
    let (image, mirror) = (site.quay.image(APP), site.serve());
    let plain = Client::plain(mirror.listener("http"));
    plain.addressing("quay.io").pull(APP, &image);
    assert_eq!(mirror.fetch("quay.io/acme/app", &image.manifest).cache(), "hit");
    assert_eq!(plain.get("/ca.crt").text(), site.read("data/ca/ca.crt"));
}

#[test]
fn the_admin_listener_is_read_only_and_serves_no_images() {
    let site = Site::new();
    let mirror = site.serve();
    mirror.admin().get("/healthz").assert_status(200);
    mirror.admin().get("/readyz").assert_status(200);
    mirror.admin().request("POST", "/metrics").assert_status(405);
    mirror.admin().get(&tag(APP, "latest")).assert_status(404);
    assert_eq!(site.hub.connections(), 0);
}

#[test]
fn a_port_in_use_stops_the_start_and_names_the_key() {
    let site = Site::new();
    let taken = site.hub.address().to_string();
    site.set(&format!("listen.https = '{taken}'")).run(&["serve"]).assert_fails(&["listen.https", &taken]);
}

#[test]
fn a_server_with_no_registry_listener_does_not_start() {
    Site::with("listen.https = ''").run(&["serve"]).assert_fails(&["listen.https", "listen.http "]);
}
