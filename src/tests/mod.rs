//! Property and table tests of the parsers and of the small algorithms, one file a topic.
