//! Replays what real drivers sent to a local mock. Bodies in `captures/` are decompressed.

use std::fs;

use super::*;

#[test]
fn captured_requests_get_expected_decision_and_change_only_in_token() {
    let capture_directory = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/authorization/captures");
    let (mut injected, mut forwarded, mut refused) = (0, 0, 0);
    for entry in fs::read_dir(capture_directory).unwrap() {
        let path = entry.unwrap().path();
        let name = path.file_stem().unwrap().to_str().unwrap();
        let call = name.split_once('_').unwrap().1;
        let original = Message::parse(&fs::read_to_string(&path).unwrap());
        let account = original.get_header(HOST).split('.').next().unwrap();
        let kind = if call == "login-pat" { "pat" } else { "oauth" };
        let authorizer = create_authorizer(
            &format!("[service.snowflake]\naccount = {account:?}\ntoken_type = {kind:?}"),
            "",
        );
        let outcome = original.forward(&authorizer);

        let refusal = match call {
            "login-jwt" => Some(Reason::ForeignCredential),
            "query-patext" => Some(Reason::PlaceholderMisuse),
            _ => None,
        };
        assert_eq!(
            outcome.as_ref().err().map(|refusal| refusal.reason),
            refusal,
            "{name}: {outcome:?}"
        );
        let Ok(sent) = outcome else {
            refused += 1;
            continue;
        };
        assert_eq!(
            (&sent.head.uri, &sent.head.headers),
            (&original.head.uri, &original.head.headers),
            "{name}"
        );
        if call.starts_with("login") {
            let mut expected = original.parse_json();
            expected["data"]["TOKEN"] = SECRET.into();
            if call == "login-pw" {
                expected["data"].as_object_mut().unwrap().remove("PASSWORD");
                expected["data"]["AUTHENTICATOR"] = "OAUTH".into();
            }
            assert_eq!(sent.parse_json(), expected, "{name}");
            injected += 1;
        } else {
            assert_eq!(sent.body, original.body, "{name}");
            forwarded += 1;
        }
    }
    assert_eq!((injected, forwarded, refused), (15, 41, 5));
}
