//! Properties of signatures and of edited errors.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(4),
        failure_persistence: None,
        ..ProptestConfig::with_cases(200)
    })]

    #[test]
    fn changed_signature_field_is_refused(
        name in prop::sample::select(&["authorization", "x-amz-date"]),
        index: prop::sample::Index,
        inserted in "[0a/;=,é]{1,3}",
    ) {
        let mut message = create_request("GET /a", BUCKET_HOST, &[], "");
        let mut value = message.get_header(name).to_owned();
        value.insert_str(index.index(value.len()), &inserted);
        let value = http::HeaderValue::from_bytes(value.as_bytes()).unwrap();
        message.head.headers.insert(name, value);
        prop_assert!(message.send(&create_authorizer(TABLE, "")).is_err());
    }

    #[test]
    fn error_edit_only_removes_text(
        error in r#"(<Token-0>|"Token-0":|Signature=|\\u002|["<é\\a ]){0,10}"#,
    ) {
        let sent = create_request("GET /a", BUCKET_HOST, &[], "").send(&create_authorizer(TABLE, ""));
        let edited = sent.unwrap().read_response(400, &error).unwrap();
        let mut original = error.chars();
        prop_assert!(edited.chars().all(|character| original.any(|it| it == character)));
    }

    #[test]
    fn signed_request_with_any_key_and_query_is_verified(
        key in "([a-c./~]|%[0-9A-F]{2}){0,12}",
        query in "([a-c=&+*]|%[2-7][0-9A-F]){0,12}",
        host in prop::sample::select(&[BUCKET_HOST, "lambda.us-east-1.amazonaws.com"]),
    ) {
        let message = create_request(&format!("GET /a{key}a?{query}"), host, &[], "");
        let sent = message.send(&create_authorizer(TABLE, "")).unwrap().message;
        prop_assert_eq!(sent.head.uri, message.head.uri);
    }
}
