//! containerd: a `hosts.toml` for each registry, and the setting that makes its CRI service read them.

use anyhow::{Result, ensure};
use toml_edit::{Item, Table, value};

use super::{Mirror, Node, edit};

const CONFIG: &str = "/etc/containerd/config.toml";
const CERTS: &str = "/etc/containerd/certs.d";

pub fn configure(mirror: &Mirror<'_>, node: &mut Node) -> Result<()> {
    let (mut folder, mut needs_restart) = (CERTS.to_owned(), false);
    node.edit(CONFIG, |present| {
        edit::toml(present, |config| {
            needs_restart = point_cri_at(config, &mut folder)?;
            Ok(())
        })
    })?;
    for registry in &mirror.registries {
        let ca = node.trust(mirror, format!("{folder}/{registry}/pullthru-ca.crt"))?;
        let path = format!("{folder}/{registry}/hosts.toml");
        node.edit(&path, |present| edit::toml(present, |hosts| add_host(hosts, mirror, ca.as_deref())))?;
    }
    node.then(if needs_restart {
        "restart containerd: systemctl restart containerd"
    } else {
        "nothing needs a restart"
    });
    node.then(format!("ctr needs --hosts-dir {folder}; Kubernetes does not"));
    Ok(())
}

/// Follows a `config_path` that is already set, or sets it. Returns whether it did.
fn point_cri_at(config: &mut Table, folder: &mut String) -> Result<bool> {
    if config.is_empty() {
        config.insert("version", value(2));
    }
    let plugin = match config.get("version").and_then(Item::as_integer) {
        None | Some(1) => "cri",
        Some(2) => "io.containerd.grpc.v1.cri",
        Some(_) => "io.containerd.cri.v1.images",
    };
    let disabled = config.get("disabled_plugins").and_then(Item::as_array);
    if disabled.into_iter().flatten().any(|name| matches!(name.as_str(), Some("cri" | "io.containerd.grpc.v1.cri"))) {
        return Ok(false);
    }
    let registry = edit::table(config, &["plugins", plugin, "registry"])?;
    let present = registry.get("config_path").and_then(Item::as_str).unwrap_or_default();
    // Some pulls take a list of folders for one folder's name, and silently find no mirror.
    if let Some(first) = present.split(':').next().filter(|first| !first.is_empty()) {
        *folder = first.trim_end_matches('/').to_owned();
        if first == present {
            return Ok(false);
        }
    }
    let has_old_mirrors =
        registry.get("mirrors").and_then(Item::as_table_like).is_some_and(|mirrors| !mirrors.is_empty());
    ensure!(
        !has_old_mirrors,
        "containerd refuses config_path beside registry.mirrors; move those to hosts.toml files first"
    );
    registry.insert("config_path", value(folder.as_str()));
    Ok(true)
}

fn add_host(hosts: &mut Table, mirror: &Mirror<'_>, ca: Option<&str>) -> Result<()> {
    let url = mirror.url.to_string();
    // `server` is the last resort, and the registry itself when it is left out.
    if !mirror.fallback {
        hosts.insert("server", value(&url));
        ca.inspect(|ca| edit::lead_toml_list(hosts, "ca", ca));
    } else if hosts.get("server").and_then(Item::as_str) == Some(&url) {
        hosts.remove("server");
    }
    let host = edit::table(hosts, &["host", &url])?;
    host.insert("capabilities", value(toml_edit::Array::from_iter(["pull", "resolve"])));
    ca.inspect(|ca| edit::lead_toml_list(host, "ca", ca));

    // Hosts are tried in the order in which they stand in the file.
    let all = edit::table(hosts, &["host"])?;
    let first = all.iter().filter_map(|(_, host)| host.as_table()?.position()).min();
    if let Some(ours) = all.get_mut(&url).and_then(Item::as_table_mut).filter(|ours| ours.position() != first) {
        ours.set_position(first.map(|first| first - 1));
    }
    Ok(())
}
