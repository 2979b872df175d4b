//! An archive to import: as raw bytes, and as JSON inside a sound tar.

#![no_main]

use pullthru::internals::{Algorithm, Digest, decompressed, inspect_archive};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    check(bytes);
    if let Ok(text) = str::from_utf8(bytes) {
        let tar = packed(text);
        if check(&tar) {
            assert!(!check(&tar[..tar.len() - 1 - bytes.len() % 1024]), "a cut went unnoticed");
        }
    }
});

/// Returns whether it was accepted, in which case every image is there with all that it uses.
fn check(archive: &[u8]) -> bool {
    let Ok(contents) = decompressed(archive).and_then(|source| inspect_archive(source, None)) else { return false };
    assert!(!contents.images.is_empty());
    for image in &contents.images {
        assert!(image.content.contains_key(&image.digest));
        let media_type = contents.blobs[&image.digest].media_type.as_deref().unwrap();
        assert!(!media_type.is_empty() && hyper::header::HeaderValue::from_str(media_type).is_ok());
        for (digest, size) in &image.content {
            let record = &contents.blobs[digest];
            assert!(record.size == *size && record.is_held_by(&image.repository));
        }
    }
    true
}

/// Mutation never finds a hash. So each line is a blob, `$N` is line N's digest, and the last line is the index.
fn packed(text: &str) -> Vec<u8> {
    let (mut tar, mut digests) = (tar::Builder::new(Vec::new()), Vec::<Digest>::new());
    let mut lines = text.lines().take(10).peekable();
    while let Some(line) = lines.next() {
        let fill =
            |line: String, (number, digest): (usize, &Digest)| line.replace(&format!("${number}"), &digest.to_string());
        let content = digests.iter().enumerate().fold(line.to_owned(), fill);
        let digest = Digest::of(Algorithm::Sha256, content.as_bytes());
        let name = if lines.peek().is_some() { format!("blobs/sha256/{}", digest.hex()) } else { "index.json".into() };
        let mut header = tar::Header::new_gnu();
        header.set_size(content.len() as u64);
        tar.append_data(&mut header, name, content.as_bytes()).unwrap();
        digests.push(digest);
    }
    tar.into_inner().unwrap()
}
