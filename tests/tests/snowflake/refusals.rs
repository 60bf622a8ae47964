//! Requests that are refused and not forwarded.

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;

use super::*;

/// A POST that must be refused.
struct RejectedRequestCase {
    reason: &'static str,
    path: String,
    headers: Vec<(&'static str, String)>,
    body: Vec<u8>,
}

fn build_case(
    reason: &'static str,
    path: &str,
    headers: &[(&'static str, &str)],
    body: impl AsRef<[u8]>,
) -> RejectedRequestCase {
    RejectedRequestCase {
        reason,
        path: path.to_owned(),
        headers: headers
            .iter()
            .map(|&(name, value)| (name, value.to_owned()))
            .collect(),
        body: body.as_ref().to_vec(),
    }
}

/// Asserts that each case is refused and audited, isn't forwarded, and leaves the session usable.
fn assert_all_refused(build_cases: impl Fn(&RawDriver) -> Vec<RejectedRequestCase>) {
    let env = TestEnv::new();
    let (mock, engine, sandbox) = start_fixture(&env, "[limits]\nsnowflake_body_bytes = 2000000");
    let mut driver = RawDriver::logged_in(&sandbox);
    let requests = build_cases(&driver);
    for (index, request) in requests.iter().enumerate() {
        let headers: Vec<_> = request
            .headers
            .iter()
            .map(|(name, value)| (*name, value.as_str()))
            .collect();
        for mut client in [sandbox.http1(HOST), sandbox.http2(HOST)] {
            println!("request {index} to {}", request.path);
            let initial_count = mock.server.requests().len();
            let reply = client.call("POST", &request.path, &headers, request.body.clone());
            reply.assert_refused(request.reason);
            assert!(
                reply.json()["message"]
                    .as_str()
                    .is_some_and(|text| !text.is_empty())
            );
            assert_eq!(mock.server.requests().len(), initial_count);
            assert_eq!(driver.select("SELECT 'next'"), "next");
        }
    }
    for request in requests {
        engine
            .audit()
            .wait_for(|event| event["decision"] == "rejected" && event["reason"] == request.reason);
    }
}

fn format_session_header(driver: &RawDriver) -> String {
    format!("Snowflake Token={}", driver.session["token"])
}

#[test]
fn placeholder_outside_authentication_field_is_refused() {
    assert_all_refused(|driver| {
        let placeholder = &driver.placeholder;
        let (bearer, session) = (
            format!("Bearer {placeholder}"),
            format_session_header(driver),
        );
        let (bearer, session) = (("authorization", &*bearer), ("authorization", &*session));
        let escaped: String = placeholder
            .bytes()
            .map(|byte| format!("\\u{byte:04x}"))
            .collect();
        let encoded: String = placeholder
            .bytes()
            .map(|byte| format!("%{byte:02X}"))
            .collect();
        let basic = format!(
            "Basic {}",
            BASE64_STANDARD.encode(format!("me:{placeholder}"))
        );
        let select = |text: &str| {
            format!(r#"{{"sqlText": "SELECT '{text}'", "statement": "SELECT '{text}'"}}"#)
        };
        let mut login = login_body(placeholder);
        login["data"]["LOGIN_NAME"] = json!(placeholder);

        let misuse = "placeholder_misuse";
        vec![
            build_case(misuse, STATEMENTS, &[bearer, JSON], select(placeholder)),
            build_case(misuse, QUERY, &[session, JSON], select(placeholder)),
            build_case(misuse, QUERY, &[session, JSON], select(&escaped)),
            build_case(
                misuse,
                QUERY,
                &[session, JSON, ("content-encoding", "gzip")],
                gzip(select(&escaped).as_bytes()),
            ),
            build_case(
                misuse,
                &format!("{QUERY}?requestId={encoded}"),
                &[session, JSON],
                "{}",
            ),
            build_case(
                misuse,
                &format!("/queries/{placeholder}/abort-request"),
                &[session],
                "",
            ),
            build_case(
                misuse,
                STATEMENTS,
                &[bearer, JSON, ("user-agent", placeholder)],
                "{}",
            ),
            build_case(misuse, STATEMENTS, &[("authorization", &basic), JSON], "{}"),
            build_case(misuse, LOGIN, &[JSON], login.to_string()),
            build_case(misuse, QUERY, &[bearer, JSON], "{}"),
            build_case(misuse, "/oauth/token-request", &[bearer], ""),
            build_case(misuse, "/api/v2/cortex/analyst/token", &[bearer], ""),
        ]
    });
}

#[test]
fn foreign_credentials_accounts_and_routes_are_refused() {
    assert_all_refused(|driver| {
        let session = format_session_header(driver);
        let session = ("authorization", &*session);
        let login_with = |field: &str, value: &str| {
            let mut login = login_body(&driver.placeholder);
            login["data"][field] = json!(value);
            login.to_string()
        };
        vec![
            build_case(
                "foreign_credential",
                STATEMENTS,
                &[("authorization", "Bearer stolen"), JSON],
                "{}",
            ),
            build_case(
                "foreign_credential",
                LOGIN,
                &[JSON],
                login_with("TOKEN", "stolen"),
            ),
            build_case(
                "foreign_credential",
                LOGIN,
                &[JSON],
                login_with("PASSWORD", "guessed"),
            ),
            build_case(
                "placeholder_misuse",
                LOGIN,
                &[JSON],
                login_with("AUTHENTICATOR", "SNOWFLAKE_JWT"),
            ),
            build_case(
                "host_mismatch",
                LOGIN,
                &[JSON],
                login_with("ACCOUNT_NAME", "other-account"),
            ),
            build_case("route_not_allowed", "/oauth/token-request", &[session], ""),
            build_case(
                "route_not_allowed",
                "/api/v2/cortex/analyst/token",
                &[session],
                "",
            ),
            build_case(
                "route_not_allowed",
                "/session/authenticator-request",
                &[JSON],
                "{}",
            ),
        ]
    });
}

#[test]
fn ambiguous_or_malformed_request_is_refused() {
    assert_all_refused(|driver| {
        let session = format_session_header(driver);
        let session = ("authorization", &*session);
        let login = login_body(&driver.placeholder).to_string();
        let with_field = |field: &str| login.replace(r#""TOKEN""#, &format!(r#"{field},"TOKEN""#));
        let gzipped = ("content-encoding", "gzip");

        let malformed = "malformed_request";
        vec![
            build_case(malformed, LOGIN, &[JSON], "not JSON"),
            build_case(
                malformed,
                LOGIN,
                &[JSON],
                with_field(r#""ACCOUNT_NAME":"other""#),
            ),
            build_case(
                malformed,
                LOGIN,
                &[JSON],
                with_field(r#""account_name":"other""#),
            ),
            build_case(
                malformed,
                LOGIN,
                &[("content-type", "application/json; charset=utf-16")],
                &login,
            ),
            build_case(malformed, QUERY, &[session, JSON, gzipped], "not gzip"),
            build_case(
                malformed,
                QUERY,
                &[session, JSON, ("content-encoding", "br")],
                "{}",
            ),
            build_case(
                malformed,
                QUERY,
                &[session, JSON, ("x-http-method-override", "GET")],
                "{}",
            ),
            build_case(malformed, "/queries/../oauth/token-request", &[session], ""),
            build_case(
                malformed,
                "/queries/..%2Foauth/token-request",
                &[session],
                "",
            ),
            build_case(
                "request_too_large",
                LOGIN,
                &[JSON, gzipped],
                gzip(&vec![b' '; 1_100_000]),
            ),
            build_case(
                "request_too_large",
                QUERY,
                &[session, JSON, gzipped],
                gzip(&vec![b' '; 2_100_000]),
            ),
        ]
    });
}

#[test]
fn oversized_body_is_refused_and_not_forwarded() {
    let env = TestEnv::new();
    let (mock, _engine, sandbox) = start_fixture(&env, "");
    let bearer = format!("Authorization: Bearer {}", sandbox.env("SNOWFLAKE_TOKEN"));
    let post = |mebibytes: usize| {
        let padding = " ".repeat(mebibytes << 20);
        let body = env.write("body", format!(r#"{{"statement": "SELECT 1"}}{padding}"#));
        let (body, url) = (
            format!("@{}", body.display()),
            format!("https://{HOST}{STATEMENTS}"),
        );
        // curl sends no body until the engine has validated the head, even on a slow machine.
        let expect_options = ["--http1.1", "--expect100-timeout", "180"];
        sandbox.curl(&[&expect_options[..], &["-H", &bearer, "--json", &body, &url]].concat())
    };
    post(32).assert_refused("request_too_large");
    assert!(mock.requests().is_empty());
    assert_eq!(post(10).json()["data"], json!([["1"]]));
}
