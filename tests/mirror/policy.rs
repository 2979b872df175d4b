//! `allow`, `deny`, and logins to the mirror itself.

use crate::support::*;

const ALL_LISTENERS: &str = "listen = { http = '127.0.0.1:0', intercept = '127.0.0.1:0' }";
const NODE: &str = "node:pass:word";

fn set_users(site: &Site, logins: &[&str]) {
    let line = |login: &&str| {
        let (user, password) = login.split_once(':').unwrap();
        // The prefix that `htpasswd -B` writes.
        format!("{user}:{}\r\n", bcrypt::hash(password, 4).unwrap().replacen("$2b$", "$2y$", 1))
    };
    site.write("htpasswd", format!("# nodes\r\n{}", logins.iter().map(line).collect::<String>()));
    site.set("access.htpasswd = 'htpasswd'");
}

#[test]
fn deny_holds_for_every_spelling_and_listener_and_for_cached_content() {
    let site = Site::with(ALL_LISTENERS);
    let (image, mirror) = (site.hub.image("library/nginx"), site.serve());
    mirror.pull("nginx", &image);
    mirror.stop();
    site.hub.forget_requests();
    let mirror = site.set("access.deny = ['docker.io/library/nginx']").serve();
    for (client, name, query) in [
        (mirror.clone(), "nginx", ""),
        (mirror.clone(), "library/nginx", ""),
        (mirror.clone(), "index.docker.io/nginx", ""),
        (mirror.clone(), "DOCKER.IO:443/library/nginx", ""),
        (mirror.clone(), "nginx", "?ns=registry-1.docker.io"),
        (mirror.addressing("registry-1.docker.io"), "library/nginx", ""),
        (mirror.intercepting("index.docker.io"), "nginx", ""),
        (Client::plain(mirror.listener("http")), "nginx", ""),
    ] {
        let list = format!("/v2/{name}/tags/list");
        for path in [tag(name, "latest"), tag(name, "uncached"), image.manifest.at(name), image.config.at(name), list] {
            client.get(&(path + query)).assert_error(403, "DENIED", &["access.deny", "docker.io/library/nginx"]);
        }
    }
    assert_eq!(site.hub.count(Any), 0);
}

#[test]
fn one_star_stays_within_a_component_two_cross_them_and_deny_wins() {
    let site = Site::with("access.allow = ['docker.io/acme/*', 'docker.io/deep/**']");
    let mirror = site.set("access.deny = ['docker.io/*/test-*']").serve();
    for (name, key) in [
        ("acme/app/inner", "access.allow"),
        ("acmeister/app", "access.allow"),
        ("quay.io/acme/app", "access.allow"),
        ("acme/test-app", "access.deny"),
    ] {
        mirror.get(&tag(name, "latest")).assert_error(403, "DENIED", &[key]);
    }
    assert_eq!(site.hub.connections() + site.quay.connections(), 0);
    for name in [APP, "deep/app", "deep/down/test-app"] {
        mirror.pull(name, &site.hub.image(name));
    }
}

#[test]
fn a_denied_images_digests_are_not_served_through_an_allowed_name() {
    let site = Site::new();
    let (image, mirror) = (site.hub.image("acme/banned"), site.serve());
    mirror.pull("acme/banned", &image);
    mirror.stop();
    let mirror = site.set("access.deny = ['docker.io/acme/banned']").serve();
    mirror.pull(APP, &site.hub.image(APP));
    for content in image.blobs().chain([&image.manifest]) {
        mirror.get(&content.at(APP)).assert_status(404);
    }
}

#[test]
fn htpasswd_guards_every_registry_listener_but_not_the_ca_or_the_probes() {
    let site = Site::with(ALL_LISTENERS);
    set_users(&site, &[NODE, "other:other-password"]);
    let (image, mirror) = (site.hub.image(APP), site.serve());
    for client in [mirror.clone(), Client::plain(mirror.listener("http")), mirror.intercepting("docker.io")] {
        client.login(NODE).get("/v2/").assert_status(200);
        client.login(NODE).pull(APP, &image);
        let wrong = ["node:mistyped", "node:other-password", "nobody:pass:word", ":"].map(|login| client.login(login));
        for stranger in wrong.into_iter().chain([client.clone(), client.header("Authorization", "Basic !")]) {
            for path in ["/v2/".into(), tag(APP, "latest"), image.config.at(APP)] {
                let refusal = stranger.get(&path).assert_error(401, "UNAUTHORIZED", &[]);
                assert_mentions(refusal.header("www-authenticate").unwrap(), &["Basic realm="]);
            }
        }
        client.get("/ca.crt").assert_status(200);
    }
    mirror.admin().get("/readyz").assert_status(200);
    assert_omits(&format!("{:?}{}", site.hub.seen(Any), mirror.stop()), &["pass:word", &base64(NODE)]);
}

#[test]
fn the_intercept_listener_takes_the_login_from_the_proxy_url() {
    let site = Site::with(ALL_LISTENERS);
    set_users(&site, &[NODE]);
    let proxy = site.behind_proxy(ProxyKind::Http);
    let (image, mirror) = (site.quay.image(APP), site.set("intercept.tunnel = ['cdn.test']").serve());
    let listener = mirror.listener("intercept");
    let wrong = Client::plain(listener).header("Proxy-Authorization", &basic("node:mistyped"));
    for (client, authority) in
        [(&wrong, "quay.io:443"), (&wrong, "cdn.test:443"), (&Client::plain(listener), "cdn.test:443")]
    {
        let refusal = client.request("CONNECT", authority).assert_status(407);
        assert_mentions(refusal.header("proxy-authenticate").unwrap(), &["Basic realm="]);
    }
    assert!(proxy.asked().is_empty());
    mirror.through(listener, "quay.io", Some(NODE)).pull(APP, &image);
    mirror.through(listener, "cdn.test", Some(NODE)).trusting(&CA.pem()).connect().unwrap();
}

#[test]
fn a_changed_htpasswd_locks_out_a_remembered_login() {
    let site = Site::new();
    set_users(&site, &[NODE]);
    let mirror = site.serve();
    mirror.login(NODE).get("/v2/").assert_status(200);
    mirror.login("node:rotated").get("/v2/").assert_status(401);
    set_users(&site, &["node:rotated"]);
    eventually("the old password is refused", || mirror.login(NODE).get("/v2/").status == 401);
    mirror.login("node:rotated").get("/v2/").assert_status(200);
}

#[test]
fn a_slow_password_check_holds_up_no_client_that_is_known() {
    let site = Site::new();
    set_users(&site, &[NODE]);
    // A cost that no test run will see the end of.
    let endless = bcrypt::hash("", 4).unwrap().replacen("$04$", "$31$", 1);
    site.write("htpasswd", format!("{}slow:{endless}\n", site.read("htpasswd")));
    let (image, mirror) = (site.hub.image(APP), site.serve());
    mirror.login(NODE).get("/v2/").assert_status(200);
    let guess = |number| {
        let mut connection = mirror.login(&format!("slow:{number}")).connect().unwrap();
        connection.send("GET", "/v2/").unwrap();
        connection
    };
    let _waiting: Vec<_> = (0..16).map(guess).collect();
    mirror.login(NODE).pull(APP, &image);
}

#[test]
fn a_hash_that_is_not_bcrypt_stops_the_start() {
    let site = Site::with("access.htpasswd = 'htpasswd'");
    site.write("htpasswd", "# nodes\nnode:hunter2\n");
    let output = site.run(&["serve"]).assert_fails(&["access.htpasswd", "line 2", "bcrypt"]);
    assert_omits(&output.stderr, &["hunter2"]);
}

#[test]
fn the_start_warns_only_when_a_login_would_cross_a_plain_listener() {
    let (http, intercept) = ("listen.http = '127.0.0.1:0'", "listen.intercept = '127.0.0.1:0'");
    let (users, clients) = ("access.htpasswd = 'htpasswd'", "upstreams.'quay.io'.client_credentials = true");
    for (listener, logins, warns) in
        [(http, users, true), (http, clients, true), (intercept, users, true), (http, "", false), ("", users, false)]
    {
        let site = Site::with(listener);
        site.write("htpasswd", "");
        assert_eq!(site.set(logins).serve().stop().contains("unencrypted"), warns, "{listener} {logins}");
    }
}
