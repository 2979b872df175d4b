//! `pullthru health` and `pullthru completions`.

use rustix::process::Signal;

use crate::support::*;

fn health(site: &Site, admin: impl std::fmt::Display) -> Output {
    site.run(&["health", "--set", &format!("listen.admin={admin}")])
}

#[test]
fn health_asks_this_machine_directly_whatever_the_upstreams_do() {
    let site = Site::new();
    let (mirror, proxy) = (site.serve(), site.behind_proxy(ProxyKind::Http));
    site.env("HTTP_PROXY", proxy.url()).hub.go_down();
    let port = mirror.listener("admin").port();
    for address in ["127.0.0.1", "0.0.0.0", "[::]"] {
        assert_eq!(health(&site, format!("{address}:{port}")).assert_ok(), "ready\n");
    }
    assert!(proxy.asked().is_empty());
}

#[test]
fn health_fails_while_the_mirror_drains() {
    let site = Site::new();
    let (blob, mirror) = (site.hub.blob(APP, MIB), site.serve());
    let gate = site.hub.hold_next_at(BlobGet, 64 * KIB);
    let download = mirror.open(&blob.at(APP));
    mirror.signal(Signal::TERM);
    eventually("the mirror drains", || mirror.admin().get("/readyz").status == 503);
    health(&site, mirror.listener("admin")).assert_fails(&["not ready", "503"]);
    gate.open();
    download.finish().assert_is(&blob);
}

#[test]
fn health_fails_when_there_is_nothing_to_ask() {
    let (site, silent) = (Site::new(), Registry::presenting(None));
    silent.always(Any, |_, reply| reply.hang_up());
    health(&site, silent.address()).assert_fails(&["no mirror answers", &silent.address().to_string()]);
    site.set("listen.admin = ''").run(&["health"]).assert_fails(&["listen.admin is off"]);
}

#[test]
fn completions_cover_the_commands_and_their_options() {
    let site = Site::new();
    for shell in ["bash", "zsh", "fish", "elvish", "powershell"] {
        assert_mentions(&site.run(&["completions", shell]).assert_ok(), &["pullthru", "doctor", "ca-fingerprint"]);
    }
    site.run(&["completions", "tcsh"]).assert_fails(&["bash", "zsh"]);
}
