//! Large blobs over several connections.

use crate::support::*;

const LARGE: usize = 20 * MIB;

/// Every byte was asked for exactly once.
#[track_caller]
fn assert_tiled(requests: &[Request], size: usize) {
    let mut ranges: Vec<_> = requests.iter().map(|request| request.range().unwrap()).collect();
    ranges.sort();
    let end =
        ranges.iter().try_fold(0, |next, &(first, last)| (first == next).then(|| last.map_or(size, |last| last + 1)));
    assert_eq!(end, Some(size), "{ranges:?}");
}

#[test]
fn parts_run_side_by_side_without_overlap_while_the_prefix_streams() {
    let site = Site::with("egress.connections_per_blob = 3");
    site.hub.use_cdn();
    let (blob, mirror, gate) = (site.hub.blob(APP, LARGE), site.serve(), Gate::default());
    let held = gate.clone();
    site.hub.always(Cdn, move |_, reply| reply.hold_at(MIB, &held));
    let mut download = mirror.open(&blob.at(APP));
    download.read(MIB);
    gate.await_arrivals(3);
    assert_eq!(site.hub.count(Cdn), 3);
    gate.open();
    download.finish().assert_is(&blob);
    assert_tiled(&site.hub.downloads(&blob), LARGE);
    assert_eq!((mirror.metric("upstream_bytes_total", &[]), site.hub.count(BlobGet)), (LARGE, 1));
}

#[test]
fn a_small_blob_takes_one_request() {
    let site = Site::new();
    let (unlisted, image) =
        (site.hub.blob(APP, 4 * MIB), site.hub.push_image(APP, "latest", Image::of_sizes(&[4 * MIB])));
    let mirror = site.serve();
    mirror.fetch(APP, &unlisted);
    mirror.pull(APP, &image);
    assert_eq!((site.hub.count(BlobGet), site.hub.count(BlobHead)), (3, 0));
}

#[test]
fn one_connection_per_blob_means_one_plain_request() {
    let site = Site::with("egress.connections_per_blob = 1");
    let blob = site.hub.blob(APP, LARGE);
    site.serve().fetch(APP, &blob);
    assert_eq!(site.hub.downloads(&blob).iter().map(Request::range).collect::<Vec<_>>(), [None]);
}

#[test]
fn an_upstream_that_ignores_ranges_is_asked_once() {
    let site = Site::new();
    site.hub.ignore_ranges();
    site.serve().fetch(APP, &site.hub.blob(APP, LARGE));
    assert_eq!(site.hub.count(BlobGet), 1);
}

#[test]
fn an_upstream_that_stops_honouring_ranges_is_finished_over_one_connection() {
    let site = Site::new();
    let (blob, mirror) = (site.hub.blob(APP, LARGE), site.serve());
    let whole = blob.bytes.clone();
    site.hub.always(BlobGet, move |request, reply| {
        if request.range().is_some_and(|(first, _)| first > 0) {
            *reply = Reply::new(200, "application/octet-stream", whole.clone());
        }
    });
    mirror.fetch(APP, &blob);
    assert!(mirror.metric("upstream_bytes_total", &[]) < 2 * LARGE);
}

#[test]
fn a_cut_part_repeats_no_byte_and_an_expired_link_is_replaced() {
    let site = Site::new();
    site.hub.use_cdn();
    let (blob, mirror, gate) = (site.hub.blob(APP, LARGE), site.serve(), Gate::default());
    let held = gate.clone();
    site.hub.times(4, Cdn, move |_, reply| reply.hold_at(KIB, &held));
    site.hub.times(2, Cdn, |_, reply| reply.cut_at(MIB));
    let download = mirror.open(&blob.at(APP));
    gate.await_arrivals(4);
    site.hub.expire_tokens_and_links();
    gate.open();
    download.finish().assert_is(&blob);
    assert_eq!(mirror.metric("upstream_bytes_total", &[]), LARGE);
}

#[test]
fn a_blob_is_finished_where_parts_are_served_only_in_turn() {
    let site = Site::new();
    let (blob, mirror) = (site.hub.blob(APP, LARGE), site.serve());

    let mut next = 0;
    site.hub.always(BlobGet, move |request, reply| match request.range() {
        Some((first, _)) if first > next => *reply = Reply::error(429, "TOOMANYREQUESTS"),
        range => next = next.max(range.map_or(0, |(first, _)| first) + reply.body.len()),
    });
    mirror.fetch(APP, &blob);
}

#[test]
fn one_corrupt_part_fails_the_whole_blob() {
    let site = Site::new();
    let (blob, mirror) = (site.hub.blob(APP, 12 * MIB), site.serve());
    site.hub.times(2, BlobGet, |request, reply| {
        if request.range().is_some_and(|(first, _)| first > 0) {
            reply.corrupt();
        }
    });
    mirror.get(&blob.at(APP)).assert_failed();
    assert_eq!(site.stored(&blob), None);
    mirror.fetch(APP, &blob);
}

#[test]
fn finished_parts_behind_a_gap_outlast_a_restart() {
    let site = Site::with("limits.shutdown_grace = '1ms'");
    let (blob, mirror) = (site.hub.blob(APP, LARGE), site.serve());
    let _never_opened = site.hub.hold_next_at(BlobGet, MIB);
    let mut download = mirror.open(&blob.at(APP));
    download.read(MIB);
    eventually("the later parts have arrived", || mirror.metric("upstream_bytes_total", &[]) >= 13 * MIB);
    mirror.stop();
    let mirror = site.serve();
    mirror.fetch(APP, &blob);
    // The gap has 7 MiB, and each connection may have had a little on its way to the disk.
    assert!(mirror.metric("upstream_bytes_total", &[]) < 12 * MIB);
}
