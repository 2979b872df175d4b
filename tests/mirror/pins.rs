//! Pinned images.
