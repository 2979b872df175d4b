//! The address of a bucket.
