//! Where settings come from, what `config` prints, and what a mistake says.

use std::path::Path;

use toml::Table;

use crate::support::*;

#[track_caller]
fn effective(site: &Site, flags: &[&str]) -> Table {
    site.run(&[&["config"], flags].concat()).assert_ok().parse().unwrap()
}

#[test]
fn no_file_is_needed_and_the_defaults_are_the_documented_ones() {
    let site = Site::new();
    let config = effective(site.env("PULLTHRU_CONFIG", ""), &[]);
    assert_eq!(config["data_dir"].as_str(), site.path("home/.local/share/pullthru").to_str());
    for (section, key, value) in [
        ("listen", "https", "0.0.0.0:5000"),
        ("listen", "http", ""),
        ("listen", "intercept", ""),
        ("listen", "admin", "127.0.0.1:5001"),
        ("cache", "max_size", "100GiB"),
        ("cache", "tag_ttl", "1m"),
    ] {
        assert_eq!(config[section][key].as_str(), Some(value), "{section}.{key}");
    }
    assert_eq!(config["upstreams"]["docker.io"]["url"].as_str(), Some("https://registry-1.docker.io"));
    assert_eq!(config["upstreams"]["quay.io"]["url"].as_str(), Some("https://quay.io"));
    assert!(!site.path("home").exists(), "checking a configuration writes nothing");
}

#[test]
fn flags_beat_the_environment_which_beats_the_file() {
    let site = Site::with("cache.max_size = '1GiB'");
    let size = |flags| effective(&site, flags)["cache"]["max_size"].as_str().unwrap().to_owned();
    site.env("PULLTHRU_CACHE_MAX_SIZE", "");
    assert_eq!(size(&[]), "1GiB");
    site.env("PULLTHRU_CACHE_MAX_SIZE", "2GiB");
    assert_eq!(size(&[]), "2GiB");
    assert_eq!(size(&["--set", "cache.max_size=3GiB"]), "3GiB");
}

#[test]
fn variables_carry_lists_switches_and_numbers() {
    let site = Site::new();
    site.env("PULLTHRU_ROUTING_SEARCH", "quay.io, docker.io").env("PULLTHRU_CACHE_OFFLINE", "true");
    let config = effective(site.env("PULLTHRU_EGRESS_CONNECTIONS_PER_BLOB", 2), &[]);
    assert_eq!(config["routing"]["search"], vec!["quay.io", "docker.io"].into());
    assert_eq!(config["cache"]["offline"], true.into());
    assert_eq!(config["egress"]["connections_per_blob"], 2.into());
}

#[test]
fn the_variables_that_kubernetes_injects_do_not_stop_the_start() {
    let site = Site::new();
    site.env("PULLTHRU_PORT", "tcp://127.0.0.1:5000").env("PULLTHRU_SERVICE_HOST", "127.0.0.1");
    site.serve().get("/v2/").assert_status(200);
}

#[test]
fn what_config_prints_reads_back_the_same() {
    let site = Site::with("cache = { max_size = '1500MB', tag_ttl = '90s' }\naccess.deny = ['docker.io/nginx']");
    let printed = site.run(&["config"]).assert_ok();
    site.write("printed.toml", &printed);
    assert_eq!(site.run(&["config", "--config", "printed.toml"]).assert_ok(), printed);
}

#[test]
fn a_file_from_windows_and_sizes_as_people_write_them_are_understood() {
    let site = Site::new();
    for (written, meant) in [("100GB", "100GB"), ("100Gi", "100GiB"), ("10 GiB", "10GiB")] {
        site.write("saved.toml", format!("\u{feff}[cache]\r\nmax_size = \"{written}\"\r\n"));
        assert_eq!(effective(&site, &["--config", "saved.toml"])["cache"]["max_size"].as_str(), Some(meant));
    }
}

#[test]
fn a_mistake_stops_the_start_with_one_line_that_names_it() {
    for (toml, fragments) in [
        ("cache.max_sise = '1GiB'", &["max_sise"][..]),
        ("cache.max_size = 'plenty'", &["cache.max_size", "plenty"]),
        ("cache.tag_ttl = 60", &["cache.tag_ttl", "unit"]),
        ("cache.offline = 'perhaps'", &["cache.offline"]),
        ("listen.https = 'anywhere'", &["listen.https"]),
        ("egress.proxy = 'ftp://proxy.test'", &["egress.proxy"]),
        ("egress.connections_per_blob = 0", &["egress.connections_per_blob"]),
        ("egress.ca_files = ['absent.pem']", &["egress.ca_files", "absent.pem"]),
        ("egress.ca_files = ['pullthru.toml']", &["egress.ca_files", "no certificate"]),
        ("routing.search = ['other.test']", &["routing.search", "other.test"]),
        ("tls.cert = 'tls.crt'", &["tls.cert", "tls.key"]),
        ("access.deny = ['nginx:latest']", &["access.deny", "nginx:latest"]),
        ("access.credentials_file = 'absent.json'", &["access.credentials_file", "absent.json"]),
        ("access.htpasswd = 'absent'", &["access.htpasswd", "absent"]),
        ("access.htpasswd = 'a'\nupstreams.'quay.io'.client_credentials = true", &["htpasswd", "client_credentials"]),
        ("upstreams.'quay.io'.url = 'quay'", &["quay.io", "url"]),
    ] {
        let site = Site::with(toml);
        for command in ["config", "serve"] {
            let output = site.run(&[command]).assert_fails(fragments);
            assert_eq!((output.stderr.lines().count(), &*output.stdout), (1, ""), "{output:?}");
        }
    }
}

#[test]
fn a_mistake_is_traced_to_its_file_line_or_variable() {
    let site = Site::new();
    site.write("broken.toml", "[cache]\nmax_size = 10GiB\n");
    site.run(&["config", "--config", "broken.toml"]).assert_fails(&["broken.toml", "line 2"]);
    site.run(&["config", "--config", "absent.toml"]).assert_fails(&["absent.toml"]);
    site.env("HTTPS_PROXY", "http://proxy.test:port").run(&["serve"]).assert_fails(&["HTTPS_PROXY"]);
    site.env("PULLTHRU_CACHE_TAG_TTL", "soon").run(&["serve"]).assert_fails(&["PULLTHRU_CACHE_TAG_TTL"]);
}

#[test]
fn config_shows_no_password_even_from_a_broken_line() {
    let site = Site::with("upstreams.'quay.io'.proxy = 'socks5://svc:hunter2@own.test'");
    site.log_in("team:hunter2").env("HTTPS_PROXY", "http://svc:hunter2@proxy.test:3128");
    let printed = site.run(&["config"]).assert_ok();
    assert_mentions(&printed, &["proxy.test:3128", "own.test"]);
    assert_omits(&printed, &["hunter2"]);
    for broken in [
        "egress.proxy = http://svc:hunter2@proxy.test",
        "egress.proxy = 'http://svc:hunter2@proxy.test:port'",
        "egress.proxy = ['http://svc:hunter2@proxy.test']",
        "egress = 'http://svc:hunter2@proxy.test'",
        "upstreams.'quay.io' = 'https://svc:hunter2@registry.test'",
        "upstreams.'quay.io'.url = 'https://svc:hunter2@registry.test'",
    ] {
        site.write("broken.toml", broken);
        let output = site.run(&["config", "--config", "broken.toml"]).assert_fails(&["broken.toml"]);
        assert_omits(&output.stderr, &["hunter2"]);
    }
}

#[test]
fn every_example_configuration_loads() {
    let mut examples = files_in(&Path::new(env!("CARGO_MANIFEST_DIR")).join("config"));
    examples.retain(|path| path.extension().is_some_and(|extension| extension == "toml"));
    assert!(!examples.is_empty());
    let site = Site::new();
    for example in examples {
        site.run(&["config", "--config", example.to_str().unwrap()]).assert_ok();
    }
}
