//! `pullthru setup`: what it prints, what it writes below a `--root`, and what it leaves alone.

use std::{
    collections::BTreeMap,
    fs::{self, Permissions},
    os::unix::fs::{PermissionsExt, symlink},
    path::PathBuf,
    process::Command,
};

use serde::Deserialize;
use serde_json::{Value, json};

use crate::support::*;

/// Never contacted: it is only ever given with `--no-check`.
const URL: &str = "https://mirror.test:5000";
const HOST: &str = "mirror.test:5000";
const INTERCEPT: [&str; 2] = ["--intercept", "http://mirror.test:5002"];
const NODE_TARGETS: [&str; 7] = ["containerd", "crio", "podman", "docker", "buildkit", "k3s", "rke2"];

const CONTAINERD: &str = "etc/containerd/config.toml";
const CRI: &str = "plugins.'io.containerd.grpc.v1.cri'";
const HUB_HOSTS: &str = "etc/containerd/certs.d/docker.io/hosts.toml";
const REGISTRIES: &str = "etc/containers/registries.conf";
const DROP_IN: &str = "etc/containers/registries.conf.d/zz-pullthru.conf";
const DAEMON: &str = "etc/docker/daemon.json";
const UNIT: &str = "etc/systemd/system/docker.service.d/zz-pullthru.conf";
const BUILDKIT: &str = "etc/buildkit/buildkitd.toml";
const K3S: &str = "etc/rancher/k3s/registries.yaml";

/// A machine whose `/` is a folder of the site.
struct Node {
    site: Site,
}

impl Node {
    fn new() -> Self {
        Self::with(&[])
    }

    fn with(files: &[(&str, &str)]) -> Self {
        let site = Site::new();
        for (path, content) in files {
            site.write(&format!("node/{path}"), content);
        }
        Self { site }
    }

    fn command(&self, target: &str, url: &str, options: &[&str]) -> Command {
        let mut command = self.site.command(&["setup", target, "--url", url, "--write", "--root"]);
        command.arg(self.site.path("node")).args(options);
        command
    }

    fn run(&self, target: &str, url: &str, options: &[&str]) -> Output {
        Output::of(self.command(target, url, options))
    }

    fn setup(&self, target: &str, options: &[&str]) -> Output {
        self.run(target, URL, &[&["--no-check", "--ca", "stand-in-ca.pem"], options].concat())
    }

    /// Returns all that it said.
    #[track_caller]
    fn install(&self, target: &str, options: &[&str]) -> String {
        let output = self.setup(target, options);
        output.stderr.clone() + &output.assert_ok()
    }

    /// Expects one line of complaint, which it returns, and no change.
    #[track_caller]
    fn assert_refuses(&self, target: &str, options: &[&str], fragments: &[&str]) -> String {
        let before = self.files();
        let complaint = self.setup(target, options).assert_fails(fragments).stderr;
        assert_eq!(complaint.lines().count(), 1, "{complaint}");
        assert_eq!(self.files(), before);
        complaint
    }

    fn path(&self, path: &str) -> PathBuf {
        self.site.path("node").join(path.trim_start_matches('/'))
    }

    fn read(&self, path: &str) -> String {
        fs::read_to_string(self.path(path)).unwrap()
    }

    #[track_caller]
    fn parse(&self, path: &str) -> Value {
        match path.rsplit('.').next() {
            Some("json") => serde_json::from_str(&self.read(path)).unwrap(),
            Some("yaml") => serde_norway::from_str(&self.read(path)).unwrap(),
            _ => toml::from_str(&self.read(path)).unwrap(),
        }
    }

    /// In the order in which containerd tries them.
    fn hosts(&self, path: &str) -> Vec<String> {
        self.parse(path)["host"].as_object().unwrap().keys().cloned().collect()
    }

    fn config_path(&self, path: &str) -> Value {
        self.parse(path)["plugins"]["io.containerd.grpc.v1.cri"]["registry"]["config_path"].clone()
    }

    fn files(&self) -> BTreeMap<String, String> {
        let root = self.site.path("node");
        let read = |file: PathBuf| {
            (file.strip_prefix(&root).unwrap().display().to_string(), fs::read_to_string(&file).unwrap_or_default())
        };
        files_in(&root).into_iter().map(read).collect()
    }

    fn mode(&self, path: &str) -> u32 {
        self.path(path).metadata().unwrap().permissions().mode() & 0o777
    }

    fn set_mode(&self, path: &str, mode: u32) {
        fs::set_permissions(self.path(path), Permissions::from_mode(mode)).unwrap();
    }

    fn link(&self, path: &str, target: impl AsRef<std::path::Path>) {
        fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        symlink(target, self.path(path)).unwrap();
    }
}

fn print(site: &Site, target: &str, options: &[&str]) -> String {
    site.run(&[&["setup", target, "--url", URL, "--no-check", "--ca", "stand-in-ca.pem"], options].concat()).assert_ok()
}

fn documents(site: &Site, target: &str, options: &[&str]) -> Vec<Value> {
    let text = print(site, target, options);
    serde_norway::Deserializer::from_str(&text).map(|document| Value::deserialize(document).unwrap()).collect()
}

#[test]
fn what_is_printed_is_what_an_empty_node_gets() {
    for target in NODE_TARGETS {
        let node = Node::new();
        let printed = print(&node.site, target, &[]);
        assert_mentions(&printed, &[HOST, &CA.pem()]);
        assert_omits(&printed, &["next:"]);
        assert_mentions(&node.install(target, &[]), &["created ", "next:"]);
        assert_eq!(printed.matches("# /etc/").count(), node.files().len());
        for (path, content) in node.files() {
            assert_mentions(&printed, &[&format!("# /{path}\n{content}")]);
        }
    }
}

#[test]
fn a_second_run_changes_nothing() {
    let plain = NODE_TARGETS.map(|target| (target, &[][..]));
    let strict = ["containerd", "podman", "k3s"].map(|target| (target, &["--no-fallback"][..]));
    for (target, options) in plain.into_iter().chain(strict).chain([("docker", &INTERCEPT[..])]) {
        let node = Node::new();
        node.install(target, options);
        let first = node.files();
        assert_omits(&node.install(target, options), &["created ", "updated ", "warning"]);
        assert_eq!(node.files(), first);
    }
}

#[test]
fn each_change_keeps_a_backup_and_the_mode() {
    let original = "{\r\n\"debug\": true}";
    let node = Node::with(&[(DAEMON, original)]);
    node.set_mode(DAEMON, 0o640);
    assert_mentions(&node.install("docker", &[]), &["updated ", "daemon.json.pullthru-1.bak"]);
    let first = node.read(DAEMON);
    node.run("docker", "https://other.test", &["--no-check"]).assert_ok();
    let backups = [1, 2].map(|number| format!("{DAEMON}.pullthru-{number}.bak"));
    assert_eq!([node.read(&backups[0]), node.read(&backups[1])], [original, &first]);
    assert_eq!([node.mode(DAEMON), node.mode(&backups[0])], [0o640; 2]);
}

#[test]
fn a_file_that_cannot_be_understood_stops_everything_and_is_not_quoted() {
    let toml = "password = hunter2\n";
    for (target, path, content) in [
        ("containerd", CONTAINERD, toml),
        ("containerd", CONTAINERD, "version = 2\nplugins = 'hunter2'"),
        ("containerd", "etc/containerd/certs.d/quay.io/hosts.toml", toml),
        ("containerd", "etc/containerd/certs.d/_default/hosts.toml", toml),
        ("podman", REGISTRIES, toml),
        ("crio", "etc/containers/registries.conf.d/10-site.conf", toml),
        ("buildkit", BUILDKIT, toml),
        ("docker", DAEMON, "{\"proxy\": hunter2"),
        ("docker", DAEMON, "[\"hunter2\"]"),
        ("docker", DAEMON, "{\"registry-mirrors\": \"hunter2\"}"),
        ("k3s", K3S, "password: [hunter2"),
        ("k3s", K3S, "password: !!int hunter2"),
        ("k3s", K3S, "mirrors: hunter2"),
    ] {
        let complaint = Node::with(&[(path, content)]).assert_refuses(target, &[], &[path, "nothing was changed"]);
        assert_omits(&complaint, &["hunter2"]);
    }
}

#[test]
fn options_that_cannot_work_are_refused() {
    let node = Node::new();
    node.assert_refuses("docker", &["--no-fallback"], &["--intercept"]);
    node.assert_refuses("buildkit", &["--no-fallback"], &["always falls back"]);
    node.assert_refuses("podman", &INTERCEPT, &["--intercept is for docker"]);
    for target in ["talos", "openshift", "kapp-controller", "rancher"] {
        node.assert_refuses(target, &[], &["leave out --write"]);
    }
    for url in ["https://mirror.test/v2", "ftp://mirror.test"] {
        node.run("docker", url, &["--no-check"]).assert_fails(&["--url"]);
    }
    node.run("docker", URL, &["--no-check", INTERCEPT[0], INTERCEPT[1]]).assert_fails(&["needs the mirror's CA"]);
    assert!(node.files().is_empty());
}

#[test]
fn links_lead_where_they_do_on_the_node_and_never_out_of_the_root() {
    for (link, target) in [("etc", ""), ("etc/docker", ""), (DAEMON, "daemon.json"), (DAEMON, "absent.json")] {
        for is_absolute in [true, false] {
            let node = Node::new();
            let bystander = node.site.write("outside/daemon.json", "{}");
            let climb = "../".repeat(link.split('/').count());
            let outside = if is_absolute { node.site.path("outside") } else { format!("{climb}outside").into() };
            node.link(link, outside.join(target));
            node.install("docker", &[]);
            assert_eq!(files_in(&node.site.path("outside")), [bystander]);
            assert_eq!(node.site.read("outside/daemon.json"), "{}");
            assert!(node.path(link).is_symlink());
            let inside = files_in(&node.path(outside.to_str().unwrap().trim_start_matches("../")));
            assert!(inside.iter().any(|file| fs::read_to_string(file).unwrap().contains(URL)), "{inside:?}");
        }
    }
}

#[test]
fn neither_a_backups_name_nor_a_config_path_leads_out_of_the_root() {
    let config = format!("version = 2\n[{CRI}.registry]\nconfig_path = '/../outside'");
    let node = Node::with(&[(DAEMON, "{}"), (CONTAINERD, &config)]);
    node.link(&format!("{DAEMON}.pullthru-1.bak"), node.site.path("outside"));
    node.install("docker", &[]);
    node.install("containerd", &[]);
    assert!(!node.site.path("outside").exists());
    assert_eq!(node.read(&format!("{DAEMON}.pullthru-2.bak")), "{}");
    assert_eq!(node.hosts("outside/docker.io/hosts.toml"), [URL]);
}

#[test]
fn a_loop_of_links_and_a_special_file_are_refused() {
    let node = Node::with(&[("etc/buildkit/other", "")]);
    node.link(DAEMON, "daemon.json");
    node.setup("docker", &[]).assert_fails(&[DAEMON, "symbolic links"]);
    rustix::fs::mkfifoat(rustix::fs::CWD, node.path(BUILDKIT), rustix::fs::Mode::RWXU).unwrap();
    node.setup("buildkit", &[]).assert_fails(&[BUILDKIT, "not a regular file"]);
}

#[test]
fn new_files_and_folders_are_readable_whatever_the_umask() {
    let node = Node::with(&[("etc/hostname", "")]);
    node.set_mode("etc", 0o750);
    let setup = node.command("podman", URL, &["--no-check", "--ca", "stand-in-ca.pem"]);
    let mut shell = Command::new("/bin/sh");
    shell.args(["-c", "umask 077; exec \"$0\" \"$@\""]).arg(setup.get_program()).args(setup.get_args());
    shell.current_dir(node.site.path("")).env_clear();
    shell.envs(setup.get_envs().filter_map(|(name, value)| Some((name, value?))));
    Output::of(shell).assert_ok();
    let folders = ["etc/containers", "etc/containers/registries.conf.d", &format!("etc/containers/certs.d/{HOST}")];
    assert_eq!(folders.map(|folder| node.mode(folder)), [0o755; 3]);
    assert_eq!([node.mode(DROP_IN), node.mode("etc")], [0o644, 0o750]);
}

#[test]
fn a_file_that_gains_a_login_becomes_private() {
    let node = Node::with(&[(DAEMON, r#"{"proxies": {"https-proxy": "http://corp.test"}}"#)]);
    node.set_mode(DAEMON, 0o644);
    node.install("docker", &INTERCEPT);
    assert_eq!([node.mode(DAEMON), node.mode(UNIT)], [0o644; 2]);
    let said = node.install("docker", &["--intercept", "http://node:hunter%402@mirror.test:5002"]);
    assert_eq!([node.mode(DAEMON), node.mode(UNIT)], [0o600; 2]);
    assert_mentions(&node.read(UNIT), &["node:hunter%%402@"]);
    assert_omits(&said, &["hunter"]);
}

#[test]
fn containerd_keeps_its_settings_and_asks_the_mirror_first() {
    let own = format!("# Ours.\nversion = 2\n[{CRI}]\nsandbox_image = 'pause'\n");
    let node = Node::with(&[(CONTAINERD, &own), (HUB_HOSTS, "[host.'https://old.test']\nskip_verify = true\n")]);
    assert_mentions(&node.install("containerd", &[]), &["systemctl restart containerd"]);
    assert_mentions(&node.read(CONTAINERD), &[&own]);
    assert_eq!(node.config_path(CONTAINERD), "/etc/containerd/certs.d");
    assert_eq!(node.hosts(HUB_HOSTS), [URL, "https://old.test"]);
    let ours = &node.parse(HUB_HOSTS)["host"][URL];
    assert_eq!(ours["capabilities"], json!(["pull", "resolve"]));
    assert_eq!(node.read(ours["ca"][0].as_str().unwrap()), CA.pem());

    assert_mentions(&node.install("containerd", &["--no-fallback"]), &["nothing needs a restart"]);
    assert_eq!(node.parse(HUB_HOSTS)["server"], URL);
    node.install("containerd", &[]);
    assert_eq!(node.parse(HUB_HOSTS)["server"], Value::Null);
}

#[test]
fn the_mirror_takes_neither_the_login_nor_the_leniency_of_a_server_that_it_replaces() {
    let old = "server = 'https://old.test'\nskip_verify = true\n[header]\nauthorization = 'Basic eA=='\n";
    let node = Node::with(&[(HUB_HOSTS, old)]);
    node.install("containerd", &["--no-fallback"]);
    assert_eq!(node.parse(HUB_HOSTS)["server"], URL);
    assert_omits(&node.read(HUB_HOSTS), &["skip_verify", "authorization"]);
}

#[test]
fn containerds_config_path_is_set_where_each_version_reads_it() {
    for (present, plugin) in [
        ("", "io.containerd.grpc.v1.cri"),
        ("root = '/data'", "cri"),
        ("version = 3", "io.containerd.cri.v1.images"),
        ("version = 3\nplugins.'io.containerd.cri.v1.images'.registry.config_path = ''", "io.containerd.cri.v1.images"),
    ] {
        let node = Node::with(&[(CONTAINERD, present)]);
        node.install("containerd", &[]);
        assert_eq!(node.parse(CONTAINERD)["plugins"][plugin]["registry"]["config_path"], "/etc/containerd/certs.d");
    }
    let node = Node::with(&[(CONTAINERD, "disabled_plugins = ['cri']")]);
    node.install("containerd", &[]);
    assert_eq!(node.read(CONTAINERD), "disabled_plugins = ['cri']");
}

#[test]
fn containerds_own_config_path_is_followed_and_a_list_is_cut_to_its_first() {
    for listed in ["/etc/hosts.d", "/etc/hosts.d:/etc/docker/certs.d"] {
        let node = Node::with(&[(CONTAINERD, &format!("version = 2\n[{CRI}.registry]\nconfig_path = '{listed}'"))]);
        node.install("containerd", &[]);
        assert_eq!(node.config_path(CONTAINERD), "/etc/hosts.d");
        assert_eq!(node.hosts("etc/hosts.d/quay.io/hosts.toml"), [URL]);
    }
}

#[test]
fn settings_that_containerd_refuses_beside_config_path_stop_setup() {
    let import = "etc/containerd/site.toml";
    for old in ["mirrors.\"old.test\"", "configs.\"old.test\".tls"] {
        let config = format!("version = 2\n[{CRI}.registry.{old}]");
        Node::with(&[(CONTAINERD, &config)]).assert_refuses("containerd", &[], &[old, CONTAINERD, "hosts.toml"]);
        let node = Node::with(&[(CONTAINERD, "version = 2\nimports = ['site.toml']"), (import, &config)]);
        node.assert_refuses("containerd", &[], &[old, import]);
    }
    let harmless = format!("version = 2\n[{CRI}.registry.mirrors]\n[{CRI}.registry.configs.'old.test'.auth]");
    Node::with(&[(CONTAINERD, &harmless)]).install("containerd", &[]);
}

#[test]
fn an_import_that_replaces_the_cri_section_gets_config_path_too() {
    let main = format!(
        "version = 2\nimports = ['/{CONTAINERD}', '/etc/containerd/conf.d/*.toml']\n\
         [{CRI}.registry]\nconfig_path = '/etc/hosts.d'"
    );
    let gpu = format!("version = 2\n[{CRI}.containerd]\ndefault_runtime_name = 'nvidia'\n");
    let [early, last, unrelated, unmatched] =
        ["1.toml", "2.toml", "3.toml", "4.toml.off"].map(|name| format!("etc/containerd/conf.d/{name}"));
    let files =
        [(CONTAINERD, &*main), (&early, &gpu), (&last, &gpu), (&unrelated, "oom_score = 1"), (&unmatched, &gpu)];
    let node = Node::with(&files);
    assert_mentions(&node.install("containerd", &[]), &[&format!("warning: /{last}"), "restart containerd"]);
    assert_eq!(node.config_path(&last), "/etc/hosts.d");
    for (path, content) in files {
        assert_eq!(node.read(path) == content, path != last, "{path}");
    }
    assert_omits(&node.install("containerd", &[]), &["updated ", "warning", "restart containerd"]);
}

#[test]
fn a_config_path_in_a_nested_import_is_followed() {
    let (main, inner) = ("version = 2\nimports = ['a/a.toml']", format!("{CRI}.registry.config_path = '/etc/hosts.d'"));
    let node = Node::with(&[
        (CONTAINERD, main),
        ("etc/containerd/a/a.toml", "imports = ['b.toml', '../config.toml']"),
        ("etc/containerd/a/b.toml", &inner),
    ]);
    assert_mentions(&node.install("containerd", &[]), &["nothing needs a restart"]);
    assert_eq!(node.read(CONTAINERD), main);
    assert_eq!(node.hosts("etc/hosts.d/docker.io/hosts.toml"), [URL]);
}

#[test]
fn containerds_default_hosts_are_carried_over() {
    let default = "server = 'https://last.test'\nca = 'last.crt'\n\
                   [host.'https://old.test']\nclient = [['a.cert', '/etc/a.key']]\nheader.authorization = 'Basic eA=='\n";
    let quay = "etc/containerd/certs.d/quay.io/hosts.toml";
    let node = Node::with(&[("etc/containerd/certs.d/_default/hosts.toml", default), (quay, "# Its own.\n")]);
    assert_mentions(&node.install("containerd", &[]), &["warning: ", "_default, which no longer applies to docker.io"]);
    assert_eq!(node.hosts(HUB_HOSTS), [URL, "https://old.test"]);
    assert_eq!(node.hosts(quay), [URL]);
    let hosts = node.parse(HUB_HOSTS);
    assert_eq!([&hosts["server"], &hosts["ca"]], ["https://last.test", "/etc/containerd/certs.d/_default/last.crt"]);
    let pair = json!([["/etc/containerd/certs.d/_default/a.cert", "/etc/a.key"]]);
    assert_eq!(hosts["host"]["https://old.test"]["client"], pair);
    assert_eq!(node.mode(HUB_HOSTS), 0o600);
    assert_omits(&node.install("containerd", &[]), &["updated ", "warning"]);
}

#[test]
fn the_folder_that_containerd_prefers_is_used_and_its_certificates_still_count() {
    let folder = "/etc/containerd/certs.d/corp.test_8443_";
    let [ca, cert, key, hosts] = ["ca.crt", "me.cert", "me.key", "hosts.toml"].map(|name| format!("{folder}/{name}"));
    let node = Node::with(&[(&ca, ""), (&cert, ""), (&key, "")]);
    node.install("containerd", &["--registry", "corp.test:8443"]);
    assert_eq!(node.hosts(&hosts), [URL]);
    assert_eq!(node.parse(&hosts)["ca"], json!([ca]));
    assert_eq!(node.parse(&hosts)["client"], json!([[cert, key]]));
    assert!(!node.path(HUB_HOSTS).exists());
}

#[test]
fn podman_gets_mirrors_a_search_list_and_the_ca_beside_its_others() {
    let ca = format!("etc/containers/certs.d/{HOST}/ca.crt");
    let node = Node::with(&[(&ca, &SYSTEM_CA.pem())]);
    node.install("podman", &[]);
    let ours = node.parse(DROP_IN);
    assert_eq!(ours["unqualified-search-registries"], json!(["docker.io"]));
    let mirror = json!([{ "location": format!("{HOST}/quay.io") }]);
    assert_eq!(ours["registry"][1], json!({ "prefix": "quay.io", "location": "quay.io", "mirror": mirror }));
    assert_eq!(node.read(&ca), SYSTEM_CA.pem() + &CA.pem());

    assert_mentions(&node.install("crio", &["--no-fallback"]), &["reload crio"]);
    assert_eq!(node.parse(DROP_IN)["registry"][1], json!({ "prefix": "quay.io", "location": mirror[0]["location"] }));
}

#[test]
fn podmans_own_entries_are_carried_over_and_a_more_specific_one_is_pointed_out() {
    let main = "unqualified-search-registries = ['quay.io']\n[[registry]]\nlocation = 'quay.io/acme'";
    let site =
        "[[registry]]\nlocation = 'docker.io'\nmirror-by-digest-only = true\nmirror = [{ location = 'old.test' }]";
    let node = Node::with(&[(REGISTRIES, main), ("etc/containers/registries.conf.d/site.conf", site)]);
    assert_mentions(&node.install("podman", &[]), &["warning: ", "quay.io/acme"]);
    let ours = node.parse(DROP_IN);
    assert_eq!(ours["unqualified-search-registries"], Value::Null);
    let old = json!({ "location": "old.test", "pull-from-mirror": "digest-only" });
    assert_eq!(ours["registry"][0]["mirror"], json!([{ "location": format!("{HOST}/docker.io") }, old]));
    assert_eq!(node.read(REGISTRIES), main);
}

#[test]
fn a_later_drop_in_that_would_undo_ours_stops_setup() {
    let later = "etc/containers/registries.conf.d/zzz.conf";
    for entry in ["prefix = 'quay.io'\nlocation = 'old.test'", "prefix = ''\nlocation = 'quay.io/'"] {
        let node = Node::with(&[(later, &format!("[[registry]]\n{entry}"))]);
        node.assert_refuses("podman", &[], &[later, "quay.io", "rename"]);
        node.install("podman", &["--registry", "docker.io"]);
    }
    let later = "etc/systemd/system/docker.service.d/zzz.conf";
    let node = Node::with(&[(later, "[Service]\nEnvironment=\"HTTPS_PROXY=http://corp.test\"")]);
    node.assert_refuses("docker", &INTERCEPT, &[later, "rename"]);
}

#[test]
fn docker_keeps_its_settings_on_either_route() {
    let own = json!({ "debug": true, "registry-mirrors": ["https://old.test", format!("{URL}/")] });
    let node = Node::with(&[(DAEMON, &own.to_string())]);
    node.install("docker", &[]);
    assert_eq!(node.parse(DAEMON), json!({ "debug": true, "registry-mirrors": [URL, "https://old.test"] }));

    node.install("docker", &[INTERCEPT[0], INTERCEPT[1], "--no-fallback"]);
    assert_eq!(node.parse(DAEMON), json!({ "debug": true, "registry-mirrors": ["https://old.test"] }));
    assert_mentions(&node.read(UNIT), &["HTTPS_PROXY=http://mirror.test:5002", "SSL_CERT_DIR="]);
    for host in [HOST, "docker.io", "registry-1.docker.io", "quay.io"] {
        assert_eq!(node.read(&format!("etc/docker/certs.d/{host}/ca.crt")), CA.pem());
    }
    assert_mentions(&node.install("docker", &[]), &[&format!("warning: /{UNIT}")]);
}

#[test]
fn buildkit_keeps_its_settings() {
    let node = Node::with(&[(BUILDKIT, "debug = true # Ours.\n[registry.'docker.io']\nmirrors = ['old.test']\n")]);
    node.install("buildkit", &[]);
    assert_mentions(&node.read(BUILDKIT), &["debug = true # Ours."]);
    let registries = &node.parse(BUILDKIT)["registry"];
    assert_eq!(registries["docker.io"]["mirrors"], json!([HOST, "old.test"]));
    assert_eq!(node.read(registries[HOST]["ca"][0].as_str().unwrap()), CA.pem());
}

#[test]
fn a_plain_mirror_is_marked_as_such_and_gets_no_ca() {
    let node = Node::new();
    node.site.run(&["ca"]).assert_ok();
    for target in NODE_TARGETS {
        node.run(target, "http://mirror.test:5000", &["--no-check"]).assert_ok();
    }
    assert_eq!(node.parse(DAEMON)["insecure-registries"], json!([HOST]));
    assert_eq!(node.parse(DROP_IN)["registry"][0]["mirror"][0]["insecure"], true);
    assert_eq!(node.parse(BUILDKIT)["registry"][HOST], json!({ "http": true }));
    assert!(node.files().keys().all(|path| !path.ends_with(".crt")));
}

#[test]
fn k3s_and_rke2_keep_their_endpoints_and_logins() {
    let own = "mirrors:\n  '*': &all {endpoint: ['https://old.test']}\n  quay.io: {<<: *all}\n\
               configs:\n  old.test:\n    auth: {username: me, password: '0123'}\n    tls: {insecure_skip_verify: yes}\n";
    for product in ["k3s", "rke2"] {
        let path = format!("etc/rancher/{product}/registries.yaml");
        let node = Node::with(&[(&path, own)]);
        assert_omits(&node.install(product, &["--no-fallback"]), &["warning"]);
        let file = node.parse(&path);
        for registry in ["docker.io", "quay.io"] {
            assert_eq!(file["mirrors"][registry], json!({ "endpoint": [URL, "https://old.test"] }));
        }
        assert_mentions(&node.read(&path), &["password: '0123'", "insecure_skip_verify: yes"]);
        assert_eq!(node.read(file["configs"][HOST]["tls"]["ca_file"].as_str().unwrap()), CA.pem());
        let drop_in = format!("etc/rancher/{product}/config.yaml.d/pullthru.yaml");
        assert_eq!(node.parse(&drop_in), json!({ "disable-default-registry-endpoint": true }));
        assert_mentions(&node.install(product, &[]), &["still forbids falling back"]);
    }
}

#[test]
fn a_k3s_password_that_does_not_read_as_text_is_never_rewritten() {
    for password in ["0123", "0x1F", "1.10", "1e3", "+42", "True", ".inf", "123456789012345678901234567890"] {
        let node = Node::with(&[(K3S, &format!("configs:\n  old.test:\n    auth:\n      password: {password}\n"))]);
        assert_omits(&node.assert_refuses("k3s", &[], &[K3S, "quotes"]), &[password]);
    }
}

#[test]
fn a_k3s_rewrite_that_would_reach_the_mirror_is_pointed_out() {
    for name in ["quay.io", "*"] {
        let node = Node::with(&[(K3S, &format!("mirrors:\n  '{name}':\n    rewrite: {{'(.*)': 'cache/$1'}}\n"))]);
        assert_mentions(&node.install("k3s", &[]), &["warning: the rewrite for quay.io"]);
        assert_eq!(node.parse(K3S)["mirrors"]["quay.io"]["rewrite"], json!({ "(.*)": "cache/$1" }));
    }
}

#[test]
fn talos_gets_a_document_for_each_registry_and_one_for_the_ca() {
    for (options, skips) in [(&[][..], false), (&["--no-fallback"], true)] {
        let [hub, quay, tls] = &documents(&Site::new(), "talos", options)[..] else { panic!("not three documents") };
        assert_eq!([&hub["name"], &quay["name"], &tls["name"]], ["docker.io", "quay.io", HOST]);
        assert_eq!([&hub["endpoints"], &hub["skipFallback"]], [&json!([{ "url": URL }]), &json!(skips)]);
        assert_eq!(tls["ca"], CA.pem());
    }
}

#[test]
fn openshift_gets_both_mirror_sets_and_the_ca() {
    for (options, policy) in [(&[][..], "AllowContactingSource"), (&["--no-fallback"], "NeverContactSource")] {
        let [ca, digests, tags] = &documents(&Site::new(), "openshift", options)[..] else { panic!("not three") };
        assert_eq!(ca["data"]["mirror.test..5000"], CA.pem());
        let quay = json!({ "source": "quay.io", "mirrors": [format!("{HOST}/quay.io")], "mirrorSourcePolicy": policy });
        assert_eq!([&digests["spec"]["imageDigestMirrors"][1], &tags["spec"]["imageTagMirrors"][1]], [&quay; 2]);
    }
}

#[test]
fn kapp_controller_gets_a_proxy_without_the_mirrors_own_login() {
    let site = Site::with("egress = { proxy = 'http://svc:hunter2@corp.test:3128', no_proxy = '.corp.test' }");
    let settings = &documents(&site, "kapp-controller", &[])[0]["stringData"];
    assert_eq!([&settings["httpsProxy"], &settings["caCerts"]], ["http://corp.test:3128", &CA.pem()]);
    assert_mentions(settings["noProxy"].as_str().unwrap(), &["SERVICE_HOST", ".corp.test", "mirror.test"]);
    assert_eq!(documents(&site, "kapp-controller", &INTERCEPT)[0]["stringData"]["httpsProxy"], INTERCEPT[1]);
}

#[test]
fn rancher_gets_the_mirror_as_its_default_registry() {
    let values = json!({ "systemDefaultRegistry": HOST, "additionalTrustedCAs": true });
    assert_eq!(documents(&Site::new(), "rancher", &[]), [values]);
}

#[test]
fn a_proxy_that_would_stand_in_the_way_is_pointed_out() {
    let node = Node::new();
    node.site.env("HTTPS_PROXY", "http://svc:hunter2@corp.test:3128");
    let said = node.install("podman", &[]);
    assert_mentions(&said, &["add mirror.test to its NO_PROXY"]);
    assert_omits(&said, &["hunter2"]);
    node.site.env("NO_PROXY", "mirror.test");
    assert_omits(&node.install("podman", &[]), &["NO_PROXY"]);
}

#[test]
fn the_ca_comes_from_the_data_directory_a_file_or_the_mirror() {
    let home = Node::new();
    let (mirror, ca) = (home.site.serve(), home.site.read("data/ca/ca.crt"));
    let (file, fingerprint) = (home.site.path("data/ca/ca.crt"), home.site.run(&["ca", "--fingerprint"]).assert_ok());
    let digits = fingerprint.trim().trim_start_matches("sha256:").replace(':', "").to_uppercase();
    let pairs: Vec<_> = (0..64).step_by(2).map(|start| &digits[start..start + 2]).collect();
    let from_openssl = format!("sha256 Fingerprint={}", pairs.join(":"));
    for (node, options) in [
        (&home, &[][..]),
        (&Node::new(), &["--ca", file.to_str().unwrap()]),
        (&Node::new(), &["--ca-fingerprint", fingerprint.trim()]),
        (&Node::new(), &["--ca-fingerprint", &from_openssl]),
    ] {
        assert_mentions(&node.run("buildkit", &mirror.url(), options).assert_ok(), &["checked: ", "will accept"]);
        assert_eq!(node.read("etc/buildkit/pullthru-ca.crt"), ca);
    }
}

#[test]
fn a_wrong_fingerprint_or_ca_file_installs_nothing() {
    let (site, node) = (Site::new(), Node::new());
    let mirror = site.serve();
    for (options, complaint) in [
        (["--ca-fingerprint", &"0".repeat(64)], "not the one given"),
        (["--ca-fingerprint", "abc"], "64 hex digits"),
        (["--ca", "absent.pem"], "absent.pem"),
        (["--ca", "pullthru.toml"], "pullthru.toml"),
    ] {
        node.run("containerd", &mirror.url(), &options).assert_fails(&[complaint]);
    }
    assert!(!node.path("").exists());
}

#[test]
fn a_fingerprint_vouches_for_one_certificate_and_not_for_its_company() {
    let node = Node::new();
    node.site.hub.always(Other, |_, reply| *reply = Reply::new(200, "text/plain", SYSTEM_CA.pem() + &CA.pem()));
    let fingerprint = Content::new("", CA.certificate.to_vec()).digest;
    node.run("buildkit", &node.site.hub.url(), &["--ca-fingerprint", &fingerprint]).assert_ok();
    assert_eq!(node.read("etc/buildkit/pullthru-ca.crt"), CA.pem());
}

#[test]
fn the_check_trusts_what_the_node_will_and_no_more() {
    let (node, public) = (Node::new(), Registry::presenting(Some(&SYSTEM_CA.issue())));
    assert_mentions(&node.run("podman", &public.url(), &[]).assert_ok(), &["checked: "]);
    // Its CA is in egress.ca_files, which the node's clients know nothing of.
    let private = node.site.hub.url();
    node.run("podman", &private, &[]).assert_fails(&["the files are in place", "Stand-in CA", "--ca-fingerprint"]);
    node.site.run(&["setup", "podman", "--url", &private]).assert_fails(&["will not accept"]);

    let misnamed = CA.issue_with(new_key(), |params| params.subject_alt_names.truncate(1));
    let misnamed = Registry::presenting(Some(&misnamed));
    node.run("podman", &misnamed.url(), &["--ca", "stand-in-ca.pem"]).assert_fails(&["tls.names"]);
}

#[test]
fn the_check_notices_the_wrong_listener_and_goes_through_the_intercept_listener() {
    let node = Node::new();
    let mirror = node.site.set("listen.intercept = '127.0.0.1:0'").serve();
    let [admin, intercept] = ["admin", "intercept"].map(|role| format!("http://{}", mirror.listener(role)));
    node.run("podman", &admin, &[]).assert_fails(&["404", "not the mirror's registry listener"]);
    let said = node.run("docker", &mirror.url(), &["--intercept", &intercept]).assert_ok();
    assert_mentions(&said, &["checked: https://docker.io/v2/"]);
    node.run("docker", &mirror.url(), &["--intercept", &intercept, "--registry", "other.test"]).assert_fails(&["403"]);
}

#[test]
fn a_mirror_that_does_not_answer_fails_an_installation_but_not_a_printout() {
    let (node, silent) = (Node::new(), Registry::presenting(None));
    silent.always(Any, |_, reply| reply.hang_up());
    node.run("podman", &silent.url(), &[]).assert_fails(&["the files are in place", "--no-check"]);
    let printed = node.site.run(&["setup", "podman", "--url", &silent.url()]);
    assert_mentions(&printed.stderr, &["not checked: "]);
    assert_mentions(&printed.assert_ok(), &[&node.read(DROP_IN)]);
}
