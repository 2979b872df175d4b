//! The CONNECT listener, for clients that have no mirror setting.

use crate::support::*;

const ON: &str = "listen.intercept = '127.0.0.1:0'";

fn connect(mirror: &Mirror, authority: &str) -> Response {
    Client::plain(mirror.listener("intercept")).request("CONNECT", authority)
}

#[test]
fn a_connect_to_an_upstreams_name_is_answered_from_the_cache() {
    let site = Site::with(ON);
    let (nginx, app, mirror) = (site.hub.image("library/nginx"), site.quay.image(APP), site.serve());
    mirror.intercepting("quay.io").pull(APP, &app);
    for host in ["registry-1.docker.io", "index.docker.io", "docker.io"] {
        mirror.intercepting(host).pull("library/nginx", &nginx);
    }
    assert_eq!(site.hub.count(ManifestGet), 1);
    assert_eq!(mirror.fetch("quay.io/acme/app", &app.manifest).cache(), "hit");
}

#[test]
fn other_hosts_are_refused_without_a_connection() {
    let (site, stranger) = (Site::with(ON), Registry::start());
    let proxy = site.behind_proxy(ProxyKind::Http);
    let mirror = site.set("intercept.tunnel = ['other.test:443']").serve();
    for authority in [&stranger.address().to_string(), "cdn.test:443", "other.test:22", "another.test:443"] {
        assert_mentions(&connect(&mirror, authority).assert_status(403).text(), &["intercept.tunnel"]);
    }
    assert_eq!((stranger.connections(), proxy.asked().len()), (0, 0));
}

#[test]
fn a_listed_host_is_tunnelled_untouched_along_our_own_route() {
    let (site, other) = (Site::with(ON), Registry::start());
    other.set_auth(Auth::Open);
    let proxy = site.behind_proxy(ProxyKind::Http);
    proxy.map("other.test", other.address());
    let (blob, mirror) = (other.blob(APP, MIB), site.set("intercept.tunnel = ['.test']").serve());
    // The certificate is the far end's own, so the mirror's CA does not verify it.
    assert!(mirror.intercepting("other.test").connect().is_err());
    assert!(mirror.intercepting("other.test").trusting(&CA.pem()).get(&blob.at(APP)).body == blob.bytes);
    assert_eq!(proxy.asked(), ["CONNECT other.test:443"; 2]);
    assert_eq!(site.stored(&blob), None);
    assert_mentions(&connect(&mirror, "blocked.test:443").assert_status(502).text(), &["blocked.test", "403"]);
}

#[test]
fn an_offline_mirror_opens_no_tunnel() {
    let site = Site::with(ON);
    let proxy = site.behind_proxy(ProxyKind::Http);
    let mirror = site.set("intercept.tunnel = ['.test']\ncache.offline = true").serve();
    assert_mentions(&connect(&mirror, "cdn.test:443").assert_status(403).text(), &["offline"]);
    assert!(proxy.asked().is_empty());
}

#[test]
fn only_a_well_formed_connect_is_taken() {
    let site = Site::with(ON);
    let mirror = site.serve();
    let plain = Client::plain(mirror.listener("intercept"));
    assert_mentions(&plain.get(&format!("{}/v2/", site.hub.url())).assert_status(405).text(), &["CONNECT"]);
    for authority in ["quay.io", "quay.io:port", "user@quay.io:443", "/v2/"] {
        connect(&mirror, authority).assert_status(400);
    }
    assert_eq!(site.hub.connections() + site.quay.connections(), 0);
}
