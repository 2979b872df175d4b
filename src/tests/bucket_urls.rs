use proptest::prelude::*;
use regex_lite::Regex;

use super::{for_all, nearly, refusal, valid};
use crate::config::BucketUrl;

#[test]
fn a_url_splits_into_its_bucket_and_a_prefix_without_outer_slashes() {
    for_all(
        ("[a-z0-9][a-z0-9.-]{2,9}", prop::collection::vec("[a-zA-Z0-9][a-z0-9._=-]{0,5}", 0..4), "/{0,2}"),
        |case| {
            let (bucket, parts, slashes) = case;
            let prefix = parts.join("/");
            let url: BucketUrl = valid(&format!("s3://{bucket}/{prefix}{slashes}"));
            assert_eq!((&url.bucket, &url.prefix), (&bucket, &prefix));
            assert_eq!(url.to_string(), format!("s3://{}", [vec![bucket], parts].concat().join("/")));
        },
    );
}

#[test]
fn only_parts_that_need_no_escaping_are_accepted() {
    let part = "[a-zA-Z0-9._=-]*[a-zA-Z0-9_=-][a-zA-Z0-9._=-]*";
    let grammar = Regex::new(&format!("^s3://{part}(/{part})*/*$")).unwrap();
    for_all(nearly("s3://[a-z]{1,3}(/[a-z.]{1,2}){0,2}"), |text| {
        assert_eq!(text.parse::<BucketUrl>().is_ok(), grammar.is_match(&text));
    });
}

#[test]
fn other_forms_are_refused_with_the_right_one_and_without_their_secrets() {
    for text in [
        "bucket",
        "s3://",
        "s3:///prefix",
        "s3://bucket//prefix",
        "s3://bucket/../other",
        "s3://bucket?secret=hunter2",
        "s3://key:hunter2@bucket",
        "s3://minio.test:9000/bucket",
        "https://bucket.s3.test",
    ] {
        let message = refusal(text.parse::<BucketUrl>());
        assert!(message.contains("s3://bucket/prefix") && !message.contains("hunter2"), "{text}: {message}");
    }
}
