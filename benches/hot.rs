//! The functions that every request or every byte passes through.

use std::hint::black_box;

use criterion::{Criterion, criterion_group, criterion_main};
use pullthru::internals::ByteRange;

fn ranges(c: &mut Criterion) {
    c.bench_function("range", |b| b.iter(|| ByteRange::parse(black_box("bytes=1048576-2097151"))?.within(1 << 30)));
}

criterion_group!(hot, ranges);
criterion_main!(hot);
