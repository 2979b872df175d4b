//! `health` and `completions`.
