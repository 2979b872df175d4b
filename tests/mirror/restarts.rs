//! Shutdowns, crashes, and data directories that cannot be used as they are.

use std::{fs, path::Path};

use rustix::process::Signal;

use crate::support::*;

const ONE_CONNECTION: &str = "egress.connections_per_blob = 1";

/// Starts a download that gets no further than `offset`.
fn stuck_at(site: &Site, mirror: &Mirror, blob: &Content, offset: usize) -> Download {
    site.hub.hold_next_at(BlobGet, offset);
    let mut download = mirror.open(&blob.at(APP));
    download.read(offset);
    download
}

fn resumed_from(site: &Site, blob: &Content) -> usize {
    site.hub.downloads(blob)[1].range().map_or(0, |(first, _)| first)
}

#[test]
fn sigterm_fails_readiness_stops_accepting_and_lets_a_transfer_finish() {
    let site = Site::new();
    let (blob, mirror) = (site.hub.blob(APP, MIB), site.serve());
    let gate = site.hub.hold_next_at(BlobGet, KIB);
    let (download, mut idle) = (mirror.open(&blob.at(APP)), mirror.connect().unwrap());
    idle.request("GET", "/v2/").unwrap();
    mirror.signal(Signal::TERM);
    eventually("readiness fails", || mirror.admin().get("/readyz").status == 503);
    eventually("connections are refused", || mirror.connect().is_err());
    mirror.admin().get("/healthz").assert_status(200);
    idle.assert_closes();

    gate.open();
    download.finish().assert_is(&blob);
    mirror.await_exit();
    assert!(site.stored(&blob).is_some());
}

#[test]
fn a_transfer_that_outlasts_the_grace_period_is_resumed_after_the_restart() {
    let site = Site::with("limits.shutdown_grace = '100ms'");
    let (blob, mirror) = (site.hub.blob(APP, MIB), site.serve());
    let download = stuck_at(&site, &mirror, &blob, 300_000);
    assert_mentions(&mirror.stop(), &["limits.shutdown_grace"]);
    download.finish().assert_failed();
    site.serve().fetch(APP, &blob);
    assert_eq!(resumed_from(&site, &blob), 300_000);
}

#[test]
fn a_second_signal_cuts_the_grace_period_short() {
    let site = Site::with("limits.shutdown_grace = '1h'\negress.stall_timeout = '1h'");
    let (blob, mirror) = (site.hub.blob(APP, MIB), site.serve());
    let download = stuck_at(&site, &mirror, &blob, KIB);
    mirror.signal(Signal::INT);
    mirror.await_log(&["stopping"]);
    mirror.stop();
    download.finish().assert_failed();
}

#[test]
fn a_killed_download_is_resumed_losing_at_most_8_mib() {
    let site = Site::with(ONE_CONNECTION);
    let (blob, mirror) = (site.hub.blob(APP, 12 * MIB), site.serve());
    let _download = stuck_at(&site, &mirror, &blob, 10 * MIB);
    drop(mirror);
    assert_eq!(site.stored(&blob), None);
    let mirror = site.serve();
    mirror.fetch(APP, &blob);
    mirror.settle();
    assert!((2 * MIB..=10 * MIB).contains(&resumed_from(&site, &blob)));
    assert!(files_in(&site.path("data/partial")).is_empty());
}

#[test]
fn a_partial_file_that_was_damaged_meanwhile_is_never_served_whole() {
    let site = Site::with("limits.shutdown_grace = '1ms'");
    let (blob, mirror) = (site.hub.blob(APP, MIB), site.serve());
    let _download = stuck_at(&site, &mirror, &blob, 300_000);
    mirror.stop();
    let partial = files_in(&site.path("data/partial")).into_iter().find(|path| path.extension().is_none());
    fs::write(partial.unwrap(), vec![0; MIB]).unwrap();
    let mirror = site.serve();
    let first = mirror.get(&blob.at(APP));
    assert!(!first.succeeded() || first.body == blob.bytes);
    mirror.fetch(APP, &blob);
}

#[test]
fn a_damaged_or_missing_index_loses_no_tag_and_no_blob() {
    fn rewrite(index: &Path, change: fn(Vec<u8>) -> Vec<u8>) {
        for file in files_in(index) {
            fs::write(&file, change(fs::read(&file).unwrap())).unwrap();
        }
    }
    let damages: [fn(&Path); 5] = [
        |index| fs::remove_dir_all(index).unwrap(),
        |index| fs::remove_dir_all(index).and_then(|()| fs::write(index, "a file")).unwrap(),
        |index| rewrite(index, |bytes| vec![0xa5; bytes.len()]),
        |index| rewrite(index, |bytes| bytes[..bytes.len() / 2].to_vec()),
        |index| rewrite(index, |_| Vec::new()),
    ];
    let site = Site::new();
    let (image, mirror) = (site.hub.image(APP), site.serve());
    mirror.pull(APP, &image);
    mirror.stop();
    site.set("cache.offline = true");
    for damage in damages {
        damage(&site.path("data/index"));
        let mirror = site.serve();
        mirror.pull(APP, &image);
        assert_eq!(mirror.metric("cache_blobs", &[]), 4);
        mirror.stop();
    }
}

#[test]
fn a_second_server_is_refused_and_disturbs_nothing() {
    let site = Site::new();
    let (blob, mirror) = (site.hub.blob(APP, MIB), site.serve());
    let gate = site.hub.hold_next_at(BlobGet, KIB);
    let download = mirror.open(&blob.at(APP));
    site.run(&["serve"]).assert_fails(&["in use", "data_dir"]);
    gate.open();
    download.finish().assert_is(&blob);
    mirror.settle();
    assert!(site.stored(&blob).is_some());
}

#[test]
fn a_newer_format_is_refused_untouched() {
    let site = Site::new();
    site.serve().stop();
    let newer = site.read("data/format").trim().parse::<u32>().unwrap() + 1;
    site.write("data/format", format!("{newer}\n"));
    site.write("data/tmp/of-the-newer-release", "precious");
    let snapshot =
        || files_in(&site.path("data")).into_iter().map(|path| (fs::read(&path).ok(), path)).collect::<Vec<_>>();
    let before = snapshot();
    site.run(&["serve"]).assert_fails(&[&format!("format {newer}"), "upgrade"]);
    assert!(snapshot() == before);
}

#[test]
fn somebody_elses_folder_is_not_cleared_out() {
    let site = Site::new();
    site.write("data/tmp/notes", "precious");
    site.run(&["serve"]).assert_fails(&["data_dir"]);
    assert_eq!(site.read("data/tmp/notes"), "precious");
}

#[test]
fn a_data_directory_that_cannot_be_made_is_named() {
    Site::with("data_dir = 'pullthru.toml/data'").run(&["serve"]).assert_fails(&["pullthru.toml/data"]);
}
