//! `warm`.
