//! Images and platforms as people write them.
