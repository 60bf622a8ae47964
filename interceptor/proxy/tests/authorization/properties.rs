//! Invariants that must hold for any request.

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use super::snowflake::{BEARER, JSON, LOGIN, SESSION};
use super::*;

pub fn create_seeded_config() -> ProptestConfig {
    ProptestConfig {
        rng_seed: RngSeed::Fixed(72),
        failure_persistence: None,
        ..ProptestConfig::with_cases(600)
    }
}

/// Returns permitted requests, each with its authorizer.
fn list_valid_requests() -> Vec<(Authorizer, Message)> {
    let create_snowflake_case = |extra_toml, line, headers: &[&str], body| {
        (
            snowflake::create_account_authorizer(extra_toml),
            snowflake::create_request(line, headers, body),
        )
    };
    let create_api_case = |inject, line, headers: &[&str], body| {
        (
            services::create_api_authorizer(inject, ""),
            Message::new(line, services::API, headers, body),
        )
    };
    let login = r#"{"data":{"TOKEN":"<P>","AUTHENTICATOR":"OAUTH","NOTE":"<N>"}}"#;
    let note = r#"{"statement":"select '<N>'"}"#;
    let basic = format!("Authorization: {}", services::format_basic("u:<P>"));
    vec![
        create_snowflake_case("", LOGIN, &[JSON], login),
        create_snowflake_case(
            "role = \"R\"",
            LOGIN,
            &[JSON, "Content-Encoding: gzip"],
            login,
        ),
        create_snowflake_case("", "POST /api/v2/statements", &[JSON, BEARER], note),
        create_snowflake_case(
            "role = \"R\"",
            "POST /api/v2/statements",
            &[JSON, BEARER],
            note,
        ),
        create_snowflake_case(
            "",
            "POST /queries/v1/query-request",
            &[SESSION, "Content-Encoding: gzip"],
            note,
        ),
        create_api_case("\"basic\"", "POST /a", &[&basic], note),
        create_api_case(
            "{ cookie = \"sid\" }",
            "POST /a",
            &["Cookie: a=1; sid=<P>"],
            note,
        ),
        create_api_case("{ path = \"/bot{token}/**\" }", "POST /bot<P>/a", &[], note),
        create_api_case(
            "{ form = \"key\", route = \"POST /a\" }",
            "POST /a",
            &[super::fields::FORM],
            "key=<P>&note=<N>",
        ),
        create_api_case("{ query = \"key\" }", "POST /a?key=<P>", &[], note),
        create_api_case(
            "{ json = \"key\", route = \"POST /a\" }",
            "POST /a",
            &[JSON],
            r#"{"key":"<P>","note":"<N>"}"#,
        ),
    ]
}

#[derive(Clone, Copy, Debug)]
enum Location {
    Method,
    Path,
    Query,
    HeaderName,
    HeaderValue,
    Basic,
    Body,
}

/// Returns `message` with `text` at `location`, or `None` if that isn't valid HTTP.
fn insert_text(message: &Message, location: Location, text: &str) -> Option<Message> {
    let mut modified = message.clone();
    let (head, url) = (&mut modified.head, &message.head.uri);
    let query = url.query().unwrap_or("a");
    match location {
        Location::Method => head.method = text.parse().ok()?,
        Location::Path => head.uri = format!("{}/{text}?{query}", url.path()).parse().ok()?,
        Location::Query => head.uri = format!("{}?{query}&note={text}", url.path()).parse().ok()?,
        Location::HeaderName => drop(
            head.headers
                .append(text.parse::<HeaderName>().ok()?, 1.into()),
        ),
        Location::HeaderValue => drop(head.headers.append("x-note", text.parse().ok()?)),
        Location::Basic => drop(head.headers.append(
            "x-note",
            services::format_basic(&format!("u:{text}")).parse().ok()?,
        )),
        Location::Body => {
            modified.body = str::from_utf8(&message.body)
                .ok()?
                .replace("<N>", text)
                .into()
        }
    }
    Some(modified)
}

fn generate_location() -> impl Strategy<Value = Location> {
    select(
        &[
            Location::Method,
            Location::Path,
            Location::Query,
            Location::HeaderName,
            Location::HeaderValue,
            Location::Basic,
            Location::Body,
        ][..],
    )
}

/// Generates the placeholder under up to two layers, each escaping some bytes in one of the ways.
fn generate_escaped_placeholder() -> impl Strategy<Value = String> {
    let layer = (any::<bool>(), prop::collection::vec(0..5_u8, 1..40));
    prop::collection::vec(layer, 0..3).prop_map(|layers| {
        layers
            .into_iter()
            .fold(PLACEHOLDER.to_owned(), |text, (json, choices)| {
                let escape_byte = |(byte, choice): (u8, &u8)| match (json, choice) {
                    (true, _) if byte == b'\\' => "\\\\".into(),
                    (false, _) if matches!(byte, b'%' | b'\\') => format!("%{byte:02X}"),
                    (true, 0) => format!("\\u{byte:04x}"),
                    (true, 1) => format!("\\u{byte:04X}"),
                    (false, 0) => format!("%{byte:02x}"),
                    (false, 1) => format!("%{byte:02X}"),
                    _ => char::from(byte).to_string(),
                };
                text.bytes()
                    .zip(choices.iter().cycle())
                    .map(escape_byte)
                    .collect()
            })
    })
}

/// Generates a concatenation of fragments that are special to some parser.
fn generate_delimiter_text() -> impl Strategy<Value = String> {
    let fragments = [
        PLACEHOLDER,
        "a",
        "\"",
        "\\",
        "%",
        "&",
        ";",
        "=",
        "/",
        "..",
        ",",
        ":",
        "{",
        "}",
        "\",\"TOKEN\":\"",
        "\",\"key\":\"",
        "key",
        " ",
    ];
    prop::collection::vec(select(fragments.to_vec()), 0..5).prop_map(|fragments| fragments.concat())
}

/// Returns the request as the server reads it, with its authentication field emptied.
fn format_without_authentication(sent: &Message) -> String {
    let mut rest = sent.clone();
    if rest.head.headers.remove("authorization").is_some() {
        return rest.format_text();
    }
    let text = rest.format_text();
    for field in ["\ncookie: sid=", " /bot", "\n\nkey="] {
        if text.contains(&format!("{field}{SECRET}")) {
            return text.replacen(&format!("{field}{SECRET}"), "", 1);
        }
    }
    if let Some((_, others)) = rest
        .head
        .uri
        .query()
        .and_then(|query| query.split_once(&format!("key={SECRET}")))
    {
        assert!(others.is_empty() || others.starts_with('&'));
        return rest
            .format_text()
            .replacen(&format!("?key={SECRET}"), "", 1);
    }
    let mut body = rest.parse_json();
    for pointer in ["/data/TOKEN", "/key"] {
        body.pointer_mut(pointer).map(serde_json::Value::take);
    }
    rest.body = body.to_string().into();
    rest.format_text()
}

#[test]
fn placeholder_inserted_outside_field_is_refused() {
    let valid_requests = list_valid_requests();
    let cases = (
        0..valid_requests.len(),
        generate_location(),
        generate_escaped_placeholder(),
        "[a-z]{0,3}",
        1..200_usize,
    );
    proptest!(create_seeded_config(), |((index, location, text, padding, chunk_size) in cases)| {
        let (authorizer, message) = &valid_requests[index];
        prop_assert!(message.forward(authorizer).is_ok());
        if let Some(modified) = insert_text(message, location, &format!("{padding}{text}{padding}")) {
            let outcome = modified.forward_in_chunks(authorizer, &modified.get_origin(), chunk_size);
            let reason = match location {
                Location::HeaderName if text.contains('%') => Reason::MalformedRequest,
                _ => Reason::PlaceholderMisuse,
            };
            prop_assert_eq!(outcome.err().map(|refusal| refusal.reason), Some(reason));
        }
    });
}

#[test]
fn secret_is_sent_only_in_authentication_field() {
    let valid_requests = list_valid_requests();
    let injected = std::cell::Cell::new(0);
    let cases = (
        0..valid_requests.len(),
        prop::collection::vec((generate_location(), generate_delimiter_text()), 0..3),
    );
    proptest!(create_seeded_config(), |((index, insertions) in cases)| {
        let (authorizer, message) = &valid_requests[index];
        let modified = insertions.iter().try_fold(message.clone(), |message, (location, text)| insert_text(&message, *location, text));
        if let Some(Ok(sent)) = modified.map(|modified| modified.forward(authorizer)) {
            let basic = services::format_basic(&format!("u:{SECRET}"));
            let copies = sent.format_text().matches(SECRET).count() + sent.format_text().matches(&basic).count();
            prop_assert!(copies <= 1, "{}", sent.format_text());
            prop_assert!(!sent.format_text().contains(PLACEHOLDER), "{}", sent.format_text());
            if copies == 1 {
                prop_assert!(!format_without_authentication(&sent).contains(SECRET), "{}", sent.format_text());
                injected.set(injected.get() + 1);
            }
        }
    });
    assert!(
        injected.get() > 100,
        "only {} requests got the secret",
        injected.get()
    );
}
