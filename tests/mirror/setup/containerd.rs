//! containerd's hosts files and its `config_path`.

use super::*;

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
