//! Form fields, cookies and path segments, and several fields in one request.

use super::services::{API, create_api_authorizer};
use super::*;
use Reason::*;

pub const FORM: &str = "Content-Type: application/x-www-form-urlencoded";
pub const JSON: &str = "Content-Type: application/json";
const MULTIPART: &str = "Content-Type: multipart/form-data; boundary=B";
const FORM_FIELD: &str = "{ form = 'api_key', route = 'POST /token' }";

#[test]
fn every_listed_field_with_placeholder_gets_token() {
    let inject = format!(
        "['bearer', {{ header = 'X-Key' }}, {{ cookie = 'sid' }}, {{ query = 'a' }}, \
         {{ query = 'b' }}, {{ path = '/bot{{token}}.v1/**' }}, {}]",
        "{ form = 'key', route = 'POST /*/send' }"
    );
    let create_request = |token: &str| {
        let headers = format!("Authorization: Bearer {token}\nX-Key: {token}\nCookie: sid={token}");
        let line = format!("POST /bot{token}.v1/send?b={token}&n=%2f&a={token}");
        Message::new(
            &line,
            API,
            &[FORM, &headers],
            &format!("n=a+b&key={token}&m"),
        )
    };
    let sent = create_request("<P>").forward(&create_api_authorizer(&inject, ""));
    let (sent, expected) = (sent.unwrap(), create_request(SECRET));
    assert_eq!(
        (sent.head.uri, sent.head.headers, sent.body),
        (expected.head.uri, expected.head.headers, expected.body)
    );
}

#[test]
fn form_field_is_injected_only_in_unambiguous_form_on_its_route() {
    let authorizer = create_api_authorizer(FORM_FIELD, "");
    let gzip = "Content-Encoding: gzip";
    let utf16 = &*format!("{FORM}; charset=utf-16");
    let multipart =
        "--B\r\nContent-Disposition: form-data; name=\"api_key\"\r\n\r\ntheirs\r\n--B--";
    for (line, headers, body, expected) in [
        ("POST /token", &[FORM][..], "api_key=<P>", None),
        ("POST /token", &[FORM, gzip], "a=1&api%5Fkey=<P>", None),
        (
            "POST /token",
            &[&format!("{FORM};charset=UTF-8")],
            "api_key=<P>",
            None,
        ),
        (
            "POST /token",
            &[FORM],
            "api_key=&my_api_key=1&api_keys=2",
            None,
        ),
        ("POST /token", &[JSON], r#"{"text":"a&api_key=1"}"#, None),
        (
            "POST /token",
            &[MULTIPART],
            &multipart.replace("api_key", "file"),
            None,
        ),
        ("POST /notes?api_key=1", &[FORM], "api_key=data", None),
        (
            "POST /notes",
            &[FORM],
            "api_key=<P>",
            Some(PlaceholderMisuse),
        ),
        (
            "PUT /token",
            &[FORM],
            "api_key=<P>",
            Some(PlaceholderMisuse),
        ),
        (
            "POST /Token",
            &[FORM],
            "api_key=<P>",
            Some(PlaceholderMisuse),
        ),
        ("POST /token", &[], "api_key=<P>", Some(PlaceholderMisuse)),
        (
            "POST /token",
            &["Content-Type: text/plain"],
            "api_key=<P>",
            Some(PlaceholderMisuse),
        ),
        (
            "POST /token",
            &[FORM, "Content-Type: text/plain"],
            "api_key=<P>",
            Some(PlaceholderMisuse),
        ),
        (
            "POST /token",
            &[JSON],
            r#"{"api_key":"<P>"}"#,
            Some(PlaceholderMisuse),
        ),
        (
            "POST /token",
            &[FORM],
            "note=a;api_key=<P>",
            Some(PlaceholderMisuse),
        ),
        (
            "POST /token",
            &[FORM],
            "api_key=<P>&api_key=<P>",
            Some(PlaceholderMisuse),
        ),
        (
            "POST /token",
            &[FORM],
            "api_key=<P>&note=<P>",
            Some(PlaceholderMisuse),
        ),
        (
            "POST /token",
            &[FORM],
            "api_key=<P>&api_key=",
            Some(ForeignCredential),
        ),
        (
            "POST /token",
            &[FORM],
            "api_key=<P>&API.KEY[]=theirs",
            Some(ForeignCredential),
        ),
        (
            "POST /token",
            &[FORM],
            "+api[key=theirs",
            Some(ForeignCredential),
        ),
        (
            "POST /token?api_key=theirs",
            &[FORM],
            "api_key=<P>",
            Some(ForeignCredential),
        ),
        (
            "GET /token?api_key=theirs",
            &[],
            "",
            Some(ForeignCredential),
        ),
        (
            "PUT /TOKEN//x",
            &[FORM],
            "api_key=theirs",
            Some(ForeignCredential),
        ),
        (
            "POST /token.json",
            &[FORM],
            "api_key=theirs",
            Some(ForeignCredential),
        ),
        (
            "POST /a/../token",
            &[FORM],
            "api_key=theirs",
            Some(ForeignCredential),
        ),
        (
            "POST /token",
            &["Content-Type: text/plain"],
            "api_key=theirs",
            Some(ForeignCredential),
        ),
        (
            "POST /token",
            &[JSON],
            r#"{"API_KEY":"theirs"}"#,
            Some(ForeignCredential),
        ),
        (
            "POST /token",
            &[MULTIPART],
            multipart,
            Some(ForeignCredential),
        ),
        (
            "POST /token",
            &[FORM],
            "api_key=<P>&_method=PUT",
            Some(MalformedRequest),
        ),
        (
            "POST /token?_method=PUT",
            &[FORM],
            "api_key=<P>",
            Some(MalformedRequest),
        ),
        (
            "POST /token",
            &[FORM, JSON],
            "api_key=<P>",
            Some(MalformedRequest),
        ),
        ("POST /token", &[utf16], "a=1", Some(MalformedRequest)),
    ] {
        let result = Message::new(line, API, headers, body).forward(&authorizer);
        let reason = result.as_ref().err().map(|refusal| refusal.reason);
        assert_eq!(reason, expected, "{line} {headers:?} {body}");
        if let Ok(sent) = result {
            assert_eq!(sent.body, body.replace("<P>", SECRET).as_bytes());
        }
    }
}

#[test]
fn json_field_is_foreign_under_any_spelling_of_its_route() {
    let authorizer = create_api_authorizer("{ json = 'key', route = 'POST /login' }", "");
    let get_reason = |line| {
        Message::new(line, API, &[JSON], r#"{"key":"theirs"}"#).get_refusal_reason(&authorizer)
    };
    for line in [
        "POST /LOGIN",
        "POST /login//",
        "POST /login.json",
        "POST /a/../login",
    ] {
        assert_eq!(get_reason(line), Some(ForeignCredential), "{line}");
    }
    assert_eq!(get_reason("POST /login/history"), None);
}

#[test]
fn cookie_is_injected_before_other_cookies() {
    let authorizer = create_api_authorizer("{ cookie = 'sid' }", "");
    let headers = [r#"Cookie: shown=""#, r#"Cookie: a=1;sid=<P>; b=""#];
    let sent = Message::new("GET /", API, &headers, "")
        .forward(&authorizer)
        .unwrap();
    let cookies = Vec::from_iter(sent.head.headers.get_all("cookie"));
    assert_eq!(cookies, [&format!(r#"sid={SECRET}; shown="; a=1; b=""#)]);
}

#[test]
fn cookie_is_refused_if_repeated_or_foreign() {
    let authorizer = create_api_authorizer("{ cookie = 'sid' }", "");
    for (cookies, expected) in [
        ("sid=; psid=1; next=/a?sid=1", None),
        ("a=<P>", Some(PlaceholderMisuse)),
        ("a=1,sid=<P>", Some(PlaceholderMisuse)),
        ("SID=<P>", Some(PlaceholderMisuse)),
        ("sid=<P>; a=<P>", Some(PlaceholderMisuse)),
        ("sid=<P>\nCookie: sid=<P>", Some(PlaceholderMisuse)),
        ("sid=theirs", Some(ForeignCredential)),
        ("sid=<P>; sid=", Some(ForeignCredential)),
        ("sid=<P>\nCookie: %73ID =theirs", Some(ForeignCredential)),
        ("a=1, sid=theirs", Some(ForeignCredential)),
        ("a=\"1\"sid=theirs", Some(ForeignCredential)),
        ("=sid=theirs", Some(ForeignCredential)),
    ] {
        let request = Message::new("GET /", API, &[&format!("Cookie: {cookies}")], "");
        assert_eq!(
            request.get_refusal_reason(&authorizer),
            expected,
            "{cookies}"
        );
    }
}

#[test]
fn path_field_is_refused_and_redacted_if_foreign_or_ambiguous() {
    let routes = "routes.allow = ['GET /bot*/getMe', 'GET /status']";
    let authorizer = create_api_authorizer("{ path = '/bot{token}/**' }", routes);
    let (redacted, template) = (Some("/bot{token}/getMe"), Some("/bot{token}/**"));
    for (path, expected_reason, expected_path) in [
        ("/status", None, None),
        ("/bot<P>/getMe", None, redacted),
        (
            "/bot<P>/a/<P>",
            Some(PlaceholderMisuse),
            Some(&*format!("/bot{{token}}/a/{PLACEHOLDER}")),
        ),
        ("/bot<P>x/getMe", Some(PlaceholderMisuse), redacted),
        ("/bot<P>/../notes", Some(PlaceholderMisuse), template),
        ("/bot<P>/a%2Fb", Some(PlaceholderMisuse), template),
        ("/bot1:theirs/getMe", Some(ForeignCredential), redacted),
        ("/BOT1:theirs/getMe", Some(MalformedRequest), template),
        ("/%62ot1:theirs/getMe", Some(MalformedRequest), template),
        ("/%2562ot1:theirs/getMe", Some(MalformedRequest), template),
        ("//bot1:theirs/getMe", Some(MalformedRequest), template),
        ("/a/../bot1:theirs/getMe", Some(MalformedRequest), template),
    ] {
        let request = Message::new(&format!("GET {path}"), API, &[], "");
        let refusal = request.forward(&authorizer).err();
        assert!(!format!("{refusal:?}").contains("theirs"), "{refusal:?}");
        assert_eq!(refusal.map(|it| it.reason), expected_reason, "{path}");
        let (head, origin) = (&request.head, request.get_origin());
        let logged_path = authorizer.redact_path(&origin, &head.method, head.uri.path());
        assert_eq!(logged_path.as_deref(), expected_path, "{path}");
    }
    let unlisted = Message::new("GET /bot<P>/close", API, &[], "").forward(&authorizer);
    assert_eq!(
        unlisted.unwrap_err().remedy.as_deref(),
        Some(r#"[service.api] routes.allow = ["GET /bot*/close"]"#)
    );
    let other_port = Message::new("GET /bot1:theirs/a", "api.example.com:8443", &[], "");
    let refusal = other_port.forward(&authorizer).unwrap_err();
    assert!(!format!("{refusal:?}").contains("theirs"), "{refusal:?}");
}

#[test]
fn form_field_is_not_injected_where_server_could_parse_request_differently() {
    let authorizer = create_api_authorizer("{ form = 'key', route = 'POST /apps/*/token' }", "");
    for (path, body, is_injected) in [
        ("/apps/a/token", r#"blocks={"a":1}&key=<P>"#, true),
        ("/apps/a/token", r#"{"text":"&key=<P>&"}"#, false),
        ("/apps/a/token", "<text>&key=<P>&</text>", false),
        ("/apps/a%20b/token", "key=<P>", true),
        ("/apps/a%3F/token", "key=<P>", false),
        ("/apps/a%2523/token", "key=<P>", false),
    ] {
        let sent = Message::new(&format!("POST {path}"), API, &[FORM], body).forward(&authorizer);
        assert_eq!(sent.is_ok(), is_injected, "{path} {body}");
    }
}
