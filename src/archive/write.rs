use std::{
    collections::BTreeSet,
    io::{self, BufReader, BufWriter, Read, Write},
};

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::{CONTAINERD_NAME, OCI_NAME, PRIVATE, Packed};
use crate::{
    cache::Image,
    oci::{Hasher, OCI_INDEX},
    store::Store,
};

const BUFFER: usize = 256 << 10;

/// Streams images out of the store, checking each blob on its way. `written` hears of each one's size.
pub fn write(store: &Store, images: &[Packed], output: impl Write, written: impl Fn(u64)) -> Result<()> {
    let mut archive = tar::Builder::new(BufWriter::with_capacity(BUFFER, output));
    let entries = images.iter().map(|image| index_entry(store, image)).collect::<Result<Vec<_>>>()?;
    let index = json!({ "schemaVersion": 2, "mediaType": OCI_INDEX, "manifests": entries });
    for (name, json) in [("oci-layout", json!({ "imageLayoutVersion": "1.0.0" })), ("index.json", index)] {
        let text = json.to_string();
        append(&mut archive, name, text.len() as u64, text.as_bytes())?;
    }
    for digest in images.iter().flat_map(|image| image.content.keys()).collect::<BTreeSet<_>>() {
        let stored = store.get(digest)?.with_context(|| format!("{digest} is no longer cached"))?;
        let mut source = Hashing(BufReader::with_capacity(BUFFER, &*stored.file), Hasher::new(digest.algorithm()));
        append(
            &mut archive,
            &format!("blobs/{}/{}", digest.algorithm().name(), digest.hex()),
            stored.record.size,
            &mut source,
        )?;
        ensure!(
            source.1.finish() == *digest,
            "the cached {digest} is damaged; run `pullthru verify`, then warm the image again"
        );
        written(stored.record.size);
    }
    Ok(archive.into_inner()?.flush()?)
}

fn index_entry(store: &Store, image: &Packed) -> Result<serde_json::Value> {
    let name = Image::new(&image.repository, image.reference.clone());
    let record = store.record(&image.digest)?.with_context(|| format!("{name} is no longer cached"))?;
    // The whole name in both places, since tags alone would clash between repositories.
    let mut annotations = json!({ CONTAINERD_NAME: name, OCI_NAME: name });
    if image.private {
        annotations[PRIVATE] = "true".into();
    }
    Ok(
        json!({ "mediaType": record.media_type, "digest": image.digest, "size": record.size, "annotations": annotations }),
    )
}

/// No times or owners, so the same images always make the same archive.
fn append(archive: &mut tar::Builder<impl Write>, name: &str, size: u64, content: impl Read) -> io::Result<()> {
    let mut header = tar::Header::new_gnu();
    header.set_size(size);
    header.set_mode(0o644);
    header.set_uid(0);
    header.set_gid(0);
    archive.append_data(&mut header, name, content)
}

struct Hashing<R>(R, Hasher);

impl<R: Read> Read for Hashing<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|&length| self.1.update(&buffer[..length]))
    }
}
