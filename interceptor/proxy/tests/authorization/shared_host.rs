//! Two services that list one host.

use super::fields::{FORM, JSON};
use super::services::{API, create_api_authorizer, format_basic};
use super::*;
use Reason::*;

/// Returns the authorizer for the services `api` and `other`. Each argument has the value of
/// `inject`, and then any other keys.
pub fn create_shared_authorizer(api_keys: &str, other_keys: &str) -> Authorizer {
    let other = format!(
        "[service.other]\nhosts = '{API}'\ntoken.env = 'T'\n\
         placeholder = '{OTHER_PLACEHOLDER}'\ninject = {other_keys}"
    );
    create_api_authorizer(api_keys, &other)
}

#[test]
fn all_denials_apply_and_each_secret_needs_its_own_permission() {
    let authorizer = create_shared_authorizer(
        "'bearer'\nroutes = { allow = ['/api/**', '/both/**'], deny = 'DELETE /**' }",
        "[{ header = 'X-Key' }, { form = 'key', route = 'POST /*/token' }]\n\
         routes = { allow = ['/other/**', '/both/**'], deny = '/*/admin' }",
    );
    let (api, other) = ("Authorization: Bearer <P>", "X-Key: <O>");
    for (line, headers, body, expected) in [
        ("GET /both", &[api, other][..], "", None),
        ("GET /api", &[api], "", None),
        ("GET /other", &[other], "", None),
        ("GET /other", &[], "", None),
        ("POST /other/token", &[FORM], "key=<O>", None),
        ("GET /neither", &[], "", Some(RouteNotAllowed)),
        ("GET /other", &[api], "", Some(RouteNotAllowed)),
        ("GET /api", &[api, other], "", Some(RouteNotAllowed)),
        ("GET /other", &[api, other], "", Some(RouteNotAllowed)),
        (
            "POST /api/token",
            &[api, FORM],
            "key=<O>",
            Some(RouteNotAllowed),
        ),
        ("POST /api/token", &[FORM], "key=<O>", Some(RouteNotAllowed)),
        ("GET /api/admin", &[api], "", Some(RouteNotAllowed)),
        ("DELETE /other", &[other], "", Some(RouteNotAllowed)),
        (
            "POST /other",
            &[other, FORM],
            "_method=DELETE",
            Some(MalformedRequest),
        ),
        (
            "GET /both",
            &["Authorization: Bearer <O>"],
            "",
            Some(PlaceholderMisuse),
        ),
        ("GET /both", &["X-Key: <P>"], "", Some(PlaceholderMisuse)),
        (
            "GET /api",
            &[api, "X-Key: theirs"],
            "",
            Some(ForeignCredential),
        ),
    ] {
        let reason = Message::new(line, API, headers, body).get_refusal_reason(&authorizer);
        assert_eq!(reason, expected, "{line} {headers:?} {body}");
    }
}

#[test]
fn placeholder_in_body_passes_only_if_every_used_service_allows_it() {
    let authorizer = create_shared_authorizer(
        "'bearer'\ninert_placeholders = true",
        "{ header = 'X-Key' }",
    );
    let (api, other) = ("Authorization: Bearer <P>", "X-Key: <O>");
    for (headers, expected) in [
        (&[api][..], None),
        (&[other], Some(PlaceholderMisuse)),
        (&[api, other], Some(PlaceholderMisuse)),
    ] {
        let request = Message::new("POST /", API, headers, "KEY=<P>");
        assert_eq!(
            request.get_refusal_reason(&authorizer),
            expected,
            "{headers:?}"
        );
    }
}

#[test]
fn basic_takes_user_and_password_from_different_services() {
    let authorizer = create_shared_authorizer("{ basic = 'user' }", "{ basic = 'password' }");
    let forward = |pair| {
        let header = format!("Authorization: {}", format_basic(pair));
        let sent = Message::new("GET /", API, &[&header], "").forward(&authorizer);
        sent.map(|it| it.get_header("authorization").to_owned())
            .map_err(|it| it.reason)
    };
    assert_eq!(
        forward("<P>:<O>"),
        Ok(format_basic(&format!("{SECRET}:{OTHER_SECRET}")))
    );
    assert_eq!(forward("<O>:<P>"), Err(PlaceholderMisuse));
    assert_eq!(forward("<P>:theirs"), Err(ForeignCredential));
    assert_eq!(forward("theirs:<O>"), Err(ForeignCredential));
}

#[test]
fn json_fields_get_their_own_secrets_in_any_order() {
    let authorizer = create_shared_authorizer(
        "{ json = 'client.id', route = 'POST /login' }",
        "{ json = 'secret', route = 'POST /login' }",
    );
    for body in [
        r#"{"client":{"id":"<P>"},"secret":"<O>"}"#,
        r#"{"secret":"<O>","client":{"id":"<P>"}}"#,
    ] {
        let sent = Message::new("POST /login", API, &[JSON], body).forward(&authorizer);
        let expected = json!({ "client": { "id": SECRET }, "secret": OTHER_SECRET });
        assert_eq!(sent.unwrap().parse_json(), expected);
    }
}
