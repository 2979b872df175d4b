//! k3s and RKE2, which write containerd's configuration themselves from `registries.yaml`.

use anyhow::Result;

use super::{Mirror, Node, edit};

pub fn configure(mirror: &Mirror<'_>, node: &mut Node, product: &str, units: &str) -> Result<()> {
    let folder = format!("/etc/rancher/{product}");
    let ca = node.trust(mirror, format!("{folder}/pullthru-ca.crt"))?;
    node.edit(&format!("{folder}/registries.yaml"), |present| {
        edit::yaml(present, |file| {
            for registry in &mirror.registries {
                edit::lead_url_list(
                    edit::object(file, &["mirrors", registry.as_str()])?,
                    "endpoint",
                    &mirror.url.to_string(),
                )?;
            }
            if let Some(ca) = ca {
                edit::object(file, &["configs", mirror.authority(), "tls"])?.insert("ca_file".into(), ca.into());
            }
            Ok(())
        })
    })?;
    let drop_in = format!("{folder}/config.yaml.d/pullthru.yaml");
    if !mirror.fallback {
        node.edit(&drop_in, |_| Ok("disable-default-registry-endpoint: true\n".into()))?;
    } else if !node.read(&drop_in)?.is_empty() {
        node.then(format!("{drop_in} still forbids falling back; remove it to allow that"));
    }
    node.then(format!("restart {units} with systemctl"));
    Ok(())
}
