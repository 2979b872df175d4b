//! What the fuzz targets and benches reach for. Not a stable interface.

pub use crate::oci::ByteRange;
