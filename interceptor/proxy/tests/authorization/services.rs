use base64::prelude::*;

use super::*;
use Reason::*;

pub const API: &str = "api.example.com";
const JSON: &str = "Content-Type: application/json";

pub fn create_api_authorizer(inject: &str, extra_toml: &str) -> Authorizer {
    create_authorizer(
        &format!("[service.api]\nhosts = [{API:?}]\nenv = \"KEY\"\ninject = {inject}"),
        extra_toml,
    )
}

pub fn format_basic(pair: &str) -> String {
    format!(
        "Basic {}",
        BASE64_STANDARD.encode(
            pair.replace("<P>", PLACEHOLDER)
                .replace("<O>", OTHER_PLACEHOLDER)
        )
    )
}

fn create_get(target: &str, headers: &[&str]) -> Message {
    Message::new(&format!("GET {target}"), API, headers, "")
}

#[test]
fn header_basic_and_query_fields_get_token() {
    for (inject, name, before, after) in [
        (
            "\"bearer\"",
            "authorization",
            "bearer  <P>".into(),
            format!("bearer  {SECRET}"),
        ),
        (
            "{ header = \"X-Key\" }",
            "x-key",
            "<P>".into(),
            SECRET.into(),
        ),
        (
            "{ header = \"X-Key\", scheme = \"Token\" }",
            "x-key",
            "Token <P>".into(),
            format!("Token {SECRET}"),
        ),
        (
            "\"basic\"",
            "authorization",
            format_basic("git:<P>"),
            format_basic(&format!("git:{SECRET}")),
        ),
        (
            "\"basic\"",
            "authorization",
            format_basic("<P>:"),
            format_basic(&format!("{SECRET}:")),
        ),
    ] {
        let sent = create_get("/", &[&format!("{name}: {before}")])
            .forward(&create_api_authorizer(inject, ""))
            .unwrap();
        assert_eq!(sent.get_header(name), after);
    }
    let sent = create_get("/a?b=%2f&key=<P>&c", &[])
        .forward(&create_api_authorizer("{ query = \"key\" }", ""))
        .unwrap();
    assert_eq!(
        sent.head.uri.to_string(),
        format!("/a?b=%2f&key={SECRET}&c")
    );
}

#[test]
fn field_is_refused_unless_value_is_exactly_placeholder() {
    let authorizer = create_api_authorizer(
        "[\"bearer\", \"basic\", { header = \"X-Key\" }, { query = \"key\" }]",
        "",
    );
    let both = format!("Authorization: {}", format_basic("<P>:<P>"));
    for (target, headers, refusal) in [
        ("/", &[][..], None),
        (
            "/",
            &["Authorization: Bearer <P>x"],
            Some(PlaceholderMisuse),
        ),
        ("/", &["Authorization: Digest <P>"], Some(PlaceholderMisuse)),
        ("/", &["Authorization: Bearer <P>", "X-Key: <P>"], None),
        ("/", &["X-Key: <P>", "X-Key: <P>"], Some(PlaceholderMisuse)),
        ("/", &[&both], Some(PlaceholderMisuse)),
        ("/?key=<P>&key=<P>", &[], Some(PlaceholderMisuse)),
        ("/?echo=a;key=<P>", &[], Some(PlaceholderMisuse)),
        (
            "/",
            &["Authorization: Bearer theirs"],
            Some(ForeignCredential),
        ),
        (
            "/",
            &["X-Key: <P>", "X_Key: theirs"],
            Some(ForeignCredential),
        ),
        ("/?KEY=theirs", &["X-Key: <P>"], Some(ForeignCredential)),
        ("/?key=<P>&key=theirs", &[], Some(ForeignCredential)),
    ] {
        assert_eq!(
            create_get(target, headers).get_refusal_reason(&authorizer),
            refusal,
            "{target} {headers:?}"
        );
    }
    for echo in ["TRACE /", "trace /", "TRACK /"] {
        let request = Message::new(echo, API, &["X-Key: <P>"], "");
        assert_eq!(
            request.get_refusal_reason(&authorizer),
            Some(PlaceholderMisuse),
            "{echo}"
        );
    }
}

#[test]
fn basic_is_refused_if_other_half_could_be_token() {
    let (either, password) = ("\"basic\"", "{ basic = \"password\" }");
    let long = "0123456789abcdef0123456789abcdef01234567";
    for (inject, pair, refusal) in [
        (either, "<P>:x-oauth-basic".into(), None),
        (either, "x-access-token:<P>".into(), None),
        (either, "key_user:<P>".into(), None),
        (either, format!("{long}@example.com:<P>"), None),
        (either, format!("AC{}:<P>", &long[..32]), None),
        (password, format!("{long}:<P>"), None),
        (either, format!("{long}:<P>"), Some(ForeignCredential)),
        (
            either,
            "key_0123456789abcdef:<P>".into(),
            Some(ForeignCredential),
        ),
        (
            either,
            "<P>:somebody-elses-token".into(),
            Some(ForeignCredential),
        ),
    ] {
        let request = create_get("/", &[&format!("Authorization: {}", format_basic(&pair))]);
        let authorizer = create_api_authorizer(inject, "placeholder_prefix = \"key_\"");
        assert_eq!(
            request.get_refusal_reason(&authorizer),
            refusal,
            "{inject} {pair}"
        );
    }
}

#[test]
fn json_field_is_injected_only_on_its_route() {
    let inject = "{ json = \"auth.key\", route = \"POST /login\" }";
    let create_post = |path: &str, body| Message::new(&format!("POST {path}"), API, &[JSON], body);
    let sent = create_post("/login", r#"{"auth":{"key":"<P>"}}"#)
        .forward(&create_api_authorizer(inject, ""))
        .unwrap();
    assert_eq!(sent.parse_json()["auth"]["key"], SECRET);
    for (path, body, refusal) in [
        ("/notes", r#"{"auth":{"key":"<P>"}}"#, PlaceholderMisuse),
        ("/login", r#"{"Auth":{"key":"<P>"}}"#, PlaceholderMisuse),
        (
            "/login",
            r#"{"auth":{"key":"<P>"},"note":"<P>"}"#,
            PlaceholderMisuse,
        ),
        ("/login", r#"{"auth":{"KEY":"theirs"}}"#, ForeignCredential),
        (
            "/login?_method=PUT",
            r#"{"auth":{"key":"<P>"}}"#,
            MalformedRequest,
        ),
        (
            "/login",
            r#"{"auth":{"key":"<P>"},"_method":"PUT"}"#,
            MalformedRequest,
        ),
    ] {
        assert_eq!(
            create_post(path, body).get_refusal_reason(&create_api_authorizer(inject, "")),
            Some(refusal),
            "{path} {body}"
        );
    }
    let inert = create_api_authorizer(inject, "inert_placeholders = true");
    let sent = create_post("/login", r#"{"note":"<P>","auth":{"key":"<P>"}}"#)
        .forward(&inert)
        .unwrap();
    assert_eq!(
        sent.parse_json(),
        serde_json::json!({ "note": PLACEHOLDER, "auth": { "key": SECRET } })
    );
}

#[test]
fn body_refusal_names_inert_placeholders() {
    let chat = Message::new("POST /chat", API, &["X-Key: <P>"], "KEY=<P>");
    let refusal = chat
        .forward(&create_api_authorizer("{ header = \"X-Key\" }", ""))
        .unwrap_err();
    assert!(
        refusal.message.contains("request body") && refusal.message.contains("inert_placeholders"),
        "{refusal}"
    );
    let inert = create_api_authorizer("{ header = \"X-Key\" }", "inert_placeholders = true");
    assert_eq!(chat.forward(&inert).unwrap().body, chat.body);
    assert_eq!(
        create_get("/<P>", &[]).get_refusal_reason(&inert),
        Some(PlaceholderMisuse)
    );
}

#[test]
fn body_refusal_quotes_only_identifier_keys() {
    let authorizer = create_api_authorizer("{ json = \"key\", route = \"POST /login\" }", "");
    let history = r#"{"key":"<P>","messages":[{"content":"hi"},{"content":["K=<P>\n"]}]}"#;
    for (path, body, expected_location) in [
        ("/login", history, "body at messages[1].content[0],"),
        ("/chat", history, "body at key,"),
        ("/chat", r#"{"a":{"x-api-key":"<P>"}}"#, "body at a.…,"),
        ("/chat", r#"{"a":1,"b":{"<P>":2}}"#, "body at b,"),
        ("/chat", "KEY=<P>", "request body,"),
    ] {
        let chat = Message::new(&format!("POST {path}"), API, &[JSON], body);
        for chunk_size in [7, usize::MAX] {
            let refusal = chat.forward_in_chunks(&authorizer, &chat.get_origin(), chunk_size);
            let message = refusal.unwrap_err().message;
            assert!(message.contains(expected_location), "{body}: {message}");
        }
    }
}

#[test]
fn enveloped_body_is_streamed_instead_of_buffered() {
    let authorizer = create_api_authorizer("\"bearer\"", "");
    for (media, is_streamed) in [
        ("application/grpc-web+proto", true),
        ("application/connect+json", true),
        ("application/json", false),
    ] {
        let headers = [&*format!("Content-Type: {media}")];
        let mut request = Message::new("POST /", API, &headers, "");
        request.head.headers.insert(CONTENT_LENGTH, 100.into());
        let authorization = authorizer.authorize(&request.get_origin(), &request.head);
        assert_eq!(
            matches!(authorization, Ok(Authorization::Complete(_))),
            is_streamed,
            "{media}"
        );
    }
}

#[test]
fn request_host_must_match_connection() {
    let authorizer =
        create_api_authorizer("\"bearer\"", "[allow]\nhosts = [\"other.example.com\"]");
    let origin = create_get("/", &[]).get_origin();
    for (target, host, refusal) in [
        ("/", "API.example.com.:443", None),
        ("https://api.example.com/", API, None),
        ("/", "other.example.com", Some(HostMismatch)),
        ("/", "api.example.com:444", Some(HostMismatch)),
        ("/", "api.example.com:+443", Some(HostMismatch)),
        ("/", "[api.example.com]", Some(HostMismatch)),
        ("/", "api.example.com@other.example.com", Some(HostMismatch)),
        ("https://other.example.com/", API, Some(HostMismatch)),
        ("http://api.example.com/", API, Some(HostMismatch)),
    ] {
        let outcome = Message::new(&format!("GET {target}"), host, &[], "").forward_in_chunks(
            &authorizer,
            &origin,
            1,
        );
        assert_eq!(
            outcome.err().map(|refusal| refusal.reason),
            refusal,
            "{target} {host}"
        );
    }
    let plain = Origin {
        is_tls: false,
        ..origin
    };
    let over_http =
        create_get("/", &["Authorization: Bearer <P>"]).forward_in_chunks(&authorizer, &plain, 1);
    assert_eq!(over_http.unwrap_err().reason, PlaceholderMisuse);
    for (host, refusal) in [
        ("other.example.com", PlaceholderMisuse),
        ("unknown.example.com", HostNotAllowed),
    ] {
        assert_eq!(
            Message::new("GET /", host, &["Authorization: Bearer <P>"], "")
                .get_refusal_reason(&authorizer),
            Some(refusal)
        );
    }
}

#[test]
fn override_header_that_changes_nothing_is_accepted() {
    let authorizer = create_api_authorizer("\"bearer\"", "");
    for (header, expected) in [
        ("Forwarded: for=localhost;by=myhost;proto=https", None),
        (
            "Forwarded: for=localhost; host = other",
            Some(MalformedRequest),
        ),
        ("Forwarded: for=\"x;host=other\"", Some(MalformedRequest)),
        ("X-Forwarded-Host: other", Some(MalformedRequest)),
        // The default sealing of a response applies only to POST.
        ("X-HTTP-Method-Override: POST", Some(MalformedRequest)),
    ] {
        let reason = create_get("/a", &[header]).get_refusal_reason(&authorizer);
        assert_eq!(reason, expected, "{header}");
    }
}

#[test]
fn method_and_url_overrides_are_refused() {
    let authorizer = create_api_authorizer("\"bearer\"", "routes.allow = [\"GET /read/**\"]");
    assert_eq!(
        create_get("/read/a", &[]).get_refusal_reason(&authorizer),
        None
    );
    assert_eq!(
        create_get("/write", &[]).get_refusal_reason(&authorizer),
        Some(RouteNotAllowed)
    );
    for (target, header) in [
        ("/read/a", "X-HTTP-Method-Override: DELETE"),
        ("/read/a", "X_Original_URL: /write"),
        ("/read/a", "Forwarded: for=x;Host=other"),
        ("/read/a", "Connection: Content-Encoding"),
        ("/read/a?_method=DELETE", "A: b"),
        ("/read/%2e%2e/write", "A: b"),
    ] {
        assert_eq!(
            create_get(target, &[header]).get_refusal_reason(&authorizer),
            Some(MalformedRequest),
            "{target} {header}"
        );
    }
}
