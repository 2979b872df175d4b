//! The changes that a node needs, gathered first and then printed or made.

use std::{
    fs,
    io::{self, Write},
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};

use super::Mirror;
use crate::text;

#[derive(Default)]
pub struct Node {
    /// Where the node's `/` is. `None` when printing, which starts from an empty node.
    root: Option<PathBuf>,
    /// Paths as the node sees them, and their new content.
    files: Vec<(String, String)>,
    /// For a cluster's API rather than a file.
    pub documents: Option<String>,
    pub next_steps: Vec<String>,
}

impl Node {
    pub fn at(root: PathBuf) -> Self {
        Self { root: Some(root), ..Self::default() }
    }

    /// Empty for a file that does not exist.
    pub(super) fn read(&self, path: &str) -> Result<String> {
        match self.locate(path).map(|real| text::read(&real)) {
            Some(Err(error)) if error.kind() != io::ErrorKind::NotFound => {
                Err(error).context(format!("cannot read {path}"))
            }
            read => Ok(read.and_then(Result::ok).unwrap_or_default()),
        }
    }

    /// The paths in a folder, sorted.
    pub(super) fn list(&self, folder: &str) -> Vec<String> {
        let entries = self.locate(folder).and_then(|real| fs::read_dir(real).ok()).into_iter().flatten().flatten();
        let mut paths: Vec<_> = entries.map(|entry| format!("{folder}/{}", entry.file_name().display())).collect();
        paths.sort();
        paths
    }

    pub(super) fn edit(&mut self, path: &str, change: impl FnOnce(&str) -> Result<String>) -> Result<()> {
        let content =
            change(&self.read(path)?).with_context(|| format!("cannot merge into {path}, so nothing was changed"))?;
        self.files.push((path.to_owned(), content));
        Ok(())
    }

    /// Adds the mirror's CA to a file that may hold others. Gives the path back if there is a CA.
    pub(super) fn trust(&mut self, mirror: &Mirror<'_>, path: String) -> Result<Option<String>> {
        let Some(pem) = mirror.ca_pem() else { return Ok(None) };
        self.edit(&path, |present| {
            Ok(match present.trim() {
                "" => pem,
                _ if present.contains(pem.trim()) => present.to_owned(),
                others => format!("{others}\n{pem}"),
            })
        })?;
        Ok(Some(path))
    }

    pub(super) fn then(&mut self, step: impl Into<String>) {
        self.next_steps.push(step.into());
    }

    pub fn render(&self) -> String {
        let files: Vec<_> = self.files.iter().map(|(path, content)| format!("# {path}\n{content}")).collect();
        self.documents.clone().unwrap_or_else(|| files.join("\n"))
    }

    /// Writes the files that differ, and reports on each.
    pub fn write(&self, mut report: impl FnMut(String) -> Result<()>) -> Result<()> {
        for (path, content) in &self.files {
            let Some(real) = self.locate(path) else { continue };
            let shown = real.display();
            report(if self.read(path)? == *content {
                format!("unchanged {shown}")
            } else {
                match replace(&real, content).with_context(|| format!("cannot write {shown}"))? {
                    Some(backup) => format!("updated   {shown} (the old one is {})", backup.display()),
                    None => format!("created   {shown}"),
                }
            })?;
        }
        Ok(())
    }

    fn locate(&self, path: &str) -> Option<PathBuf> {
        Some(self.root.as_ref()?.join(path.trim_start_matches('/')))
    }
}

/// Replaces a file in one step, keeping its mode, its owner and a backup, whose path it returns.
fn replace(path: &Path, content: &str) -> io::Result<Option<PathBuf>> {
    // A link stays a link.
    let path = &fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder)?;
    let mut staged = tempfile::NamedTempFile::new_in(folder)?;
    staged.write_all(content.as_bytes())?;
    let backup = match fs::metadata(path) {
        Ok(old) => {
            std::os::unix::fs::fchown(&staged, Some(old.uid()), Some(old.gid()))?;
            staged.as_file().set_permissions(old.permissions())?;
            let mut names = (1..).map(|number: u32| path.with_added_extension(format!("pullthru-{number}.bak")));
            names.find(|name| !name.exists()).map(|backup| fs::copy(path, &backup).map(|_| backup)).transpose()?
        }
        Err(_) => {
            // A login in a proxy's URL is for root's eyes only.
            let mode = if content.contains('@') { 0o600 } else { 0o644 };
            staged.as_file().set_permissions(fs::Permissions::from_mode(mode))?;
            None
        }
    };
    staged.as_file().sync_all()?;
    staged.persist(path)?;
    Ok(backup)
}
