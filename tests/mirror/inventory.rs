//! `ls`, `rm` and `verify`.
