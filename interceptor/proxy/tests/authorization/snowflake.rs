use serde_json::json;

use super::*;
use Reason::*;

pub const ACCOUNT_HOST: &str = "acme-analytics.snowflakecomputing.com";
pub const JSON: &str = "Content-Type: application/json";
pub const BEARER: &str = "Authorization: Bearer <P>";
pub const SESSION: &str = "Authorization: Snowflake Token=\"SESSION1\"";
pub const LOGIN: &str = "POST /session/v1/login-request";

pub fn create_account_authorizer(extra_toml: &str) -> Authorizer {
    create_authorizer(
        "[service.snowflake]\naccount = \"acme-analytics\"",
        extra_toml,
    )
}

pub fn create_request(line: &str, headers: &[&str], body: &str) -> Message {
    Message::new(line, ACCOUNT_HOST, headers, body)
}

fn create_login(extra_fields: &str) -> Message {
    create_request(
        LOGIN,
        &[JSON],
        &format!(r#"{{"data":{{"TOKEN":"<P>","AUTHENTICATOR":"OAUTH"{extra_fields}}}}}"#),
    )
}

#[test]
fn sql_api_gets_token_and_type_with_body_unchanged() {
    let body = "{ \"statement\" : \"select 1\", \"statement\": 1e999 }";
    let claim = "X-Snowflake-Authorization-Token-Type: KEYPAIR_JWT";
    for line in [
        "POST /api/v2/statements?async=true",
        "GET /api/v2/statements/01b-2?partition=1",
        "POST /api/v2/statements/01b-2/cancel",
    ] {
        let sent = create_request(line, &[BEARER, claim], body)
            .forward(&create_account_authorizer(""))
            .unwrap();
        assert_eq!(sent.get_header("authorization"), format!("Bearer {SECRET}"));
        assert_eq!(
            sent.get_header("x-snowflake-authorization-token-type"),
            "OAUTH"
        );
        assert_eq!(sent.body, body.as_bytes());
    }
}

#[test]
fn token_is_not_injected_on_other_endpoints_or_spellings() {
    for line in [
        "POST /oauth/token-request",
        "POST /api/v2/cortex/analyst/token",
        "POST /api/v2/users",
        "POST /queries/v1/query-request",
        "POST /api/v2/statements/../cortex/analyst/token",
        "GET /api/v2/statements/..",
        "GET /api/v2/statements/%2e%2e%2fusers",
        "GET /api/v2/statements/a;b",
        "POST /api/v2/statements/",
        "POST /API/v2/statements",
        "POST //api/v2/statements",
        "PUT /api/v2/statements",
        "TRACE /api/v2/statements",
        LOGIN,
    ] {
        assert_eq!(
            create_request(line, &[BEARER], "").get_refusal_reason(&create_account_authorizer("")),
            Some(PlaceholderMisuse),
            "{line}"
        );
    }
}

#[test]
fn session_allows_driver_endpoints_but_not_minting() {
    for (line, refusal) in [
        ("GET /monitoring/queries//01b", None),
        ("GET /api/v2/databases/d/schemas/s/tables/tokens", None),
        ("POST /api/v2/cortex/inference:complete", None),
        ("POST /api/v2/cortex/analyst/token", Some(RouteNotAllowed)),
        (
            "POST /api/v2/cortex//analyst/%54oken/",
            Some(RouteNotAllowed),
        ),
        (
            "POST /api/v2/users/u/programmatic-access-tokens",
            Some(RouteNotAllowed),
        ),
        (
            "POST /api/v2/cortex/analyst/%2574oken",
            Some(RouteNotAllowed),
        ),
        ("GET /oauth/authorize", Some(RouteNotAllowed)),
        ("POST /session/authenticator-request", Some(RouteNotAllowed)),
        ("POST /session//token-request", Some(RouteNotAllowed)),
        ("POST /session/v1/Login-Request", Some(RouteNotAllowed)),
        ("GET /console/bootstrap", Some(RouteNotAllowed)),
        (
            "POST /queries/../session/token-request",
            Some(MalformedRequest),
        ),
    ] {
        assert_eq!(
            create_request(line, &[SESSION], "").get_refusal_reason(&create_account_authorizer("")),
            refusal,
            "{line}"
        );
    }
}

#[test]
fn other_snowflake_credentials_are_foreign() {
    for headers in [
        &["Authorization: Bearer theirs"][..],
        &["Authorization: Snowflake Token=\"theirs\""],
        &["Authorization: Basic dTpw"],
        &[SESSION, SESSION],
    ] {
        let statement = create_request("POST /api/v2/statements", headers, "");
        assert_eq!(
            statement.get_refusal_reason(&create_account_authorizer("")),
            Some(ForeignCredential),
            "{headers:?}"
        );
    }
}

#[test]
fn ambiguous_login_is_refused() {
    for (extra_fields, refusal) in [
        (r#","ACCOUNT_NAME":"ACME-Analytics""#, None),
        (r#","ACCOUNT_NAME":"other""#, Some(HostMismatch)),
        (r#","account_name":"other""#, Some(HostMismatch)),
        (r#","PASSWORD":"theirs""#, Some(ForeignCredential)),
        (r#","LOGIN_NAME":"<P>""#, Some(PlaceholderMisuse)),
        (r#","TOKEN":"<P>""#, Some(MalformedRequest)),
        (r#","token":"x""#, Some(MalformedRequest)),
        (r#","\u0054OKEN":"x""#, Some(MalformedRequest)),
        (r#","TO\u212aEN":"x""#, Some(MalformedRequest)),
        (r#","X":{"a":1,"A":2}"#, Some(MalformedRequest)),
        (r#"}} {"data":{"#, Some(MalformedRequest)),
    ] {
        assert_eq!(
            create_login(extra_fields).get_refusal_reason(&create_account_authorizer("")),
            refusal,
            "{extra_fields}"
        );
    }
    let deep = format!(",\"X\":{}{}", "[".repeat(10_000), "]".repeat(10_000));
    assert_eq!(
        create_login(&deep).get_refusal_reason(&create_account_authorizer("")),
        Some(MalformedRequest)
    );
    for media in [
        "text/plain",
        "application/json; charset=utf-16",
        "application/x-www-form-urlencoded",
    ] {
        let mut login = create_login("");
        login
            .head
            .headers
            .insert("content-type", media.parse().unwrap());
        assert_eq!(
            login.get_refusal_reason(&create_account_authorizer("")),
            Some(MalformedRequest),
            "{media}"
        );
    }
}

fn create_login_with_data(fields: &str) -> Message {
    create_request(LOGIN, &[JSON], &format!(r#"{{"data":{{{fields}}}}}"#))
}

#[test]
fn login_gets_authenticator_and_user_of_policy() {
    for (token_type, authenticator) in [
        ("oauth", "OAUTH"),
        ("pat", "PROGRAMMATIC_ACCESS_TOKEN"),
        ("keypair_jwt", "SNOWFLAKE_JWT"),
    ] {
        let authorizer =
            create_account_authorizer(&format!("token_type = '{token_type}'\nuser = 'ALICE'"));
        for fields in [
            r#""PASSWORD":"<P>","LOGIN_NAME":"ADMIN""#,
            r#""PASSWORD":"<P>","TOKEN":null,"authenticator":"snowflake","login_name":"ADMIN""#,
            r#""TOKEN":"<P>","AUTHENTICATOR":"oauth""#,
        ] {
            let sent = create_login_with_data(fields).forward(&authorizer).unwrap();
            assert_eq!(
                sent.parse_json()["data"],
                json!({ "TOKEN": SECRET, "AUTHENTICATOR": authenticator, "LOGIN_NAME": "ALICE" })
            );
        }
    }
}

#[test]
fn password_login_refuses_second_credential_and_other_authenticator() {
    for (field, expected) in [
        (r#""TOKEN":"<P>""#, PlaceholderMisuse),
        (r#""token":"<P>""#, ForeignCredential),
        (r#""TOKEN":"theirs""#, ForeignCredential),
        (r#""PASSCODE":"123456""#, ForeignCredential),
        (r#""LOGIN_NAME":"<P>""#, PlaceholderMisuse),
        (
            r#""AUTHENTICATOR":"https://acme.okta.com""#,
            PlaceholderMisuse,
        ),
        (r#""AUTHENTICATOR":"EXTERNALBROWSER""#, PlaceholderMisuse),
        (
            r#""AUTHENTICATOR":"USERNAME_PASSWORD_MFA""#,
            PlaceholderMisuse,
        ),
    ] {
        let login = create_login_with_data(&format!(r#""PASSWORD":"<P>",{field}"#));
        let refusal = login.get_refusal_reason(&create_account_authorizer("user = 'ALICE'"));
        assert_eq!(refusal, Some(expected), "{field}");
    }
}

#[test]
fn login_preserves_other_values() {
    let extra_fields = r#","N":123456789012345678901234567890,"F":1.50,"S":"\u00e9""#;
    let sent = create_login(extra_fields)
        .forward(&create_account_authorizer(""))
        .unwrap();
    assert!(
        sent.format_text().contains(extra_fields),
        "{}",
        sent.format_text()
    );
}

#[test]
fn policy_role_overrides_requested_role() {
    let authorizer = create_account_authorizer("role = \"ANALYST\"");
    let mut asking = create_login(r#","SESSION_PARAMETERS":{"role":"ACCOUNTADMIN"}"#);
    asking.head.uri = "/session/v1/login-request?a=1&roleName=ACCOUNTADMIN&%52OLENAME=X;roleName=Y"
        .parse()
        .unwrap();
    let sent = asking.forward(&authorizer).unwrap();
    assert_eq!(sent.head.uri.query(), Some("a=1&roleName=ANALYST"));
    assert_eq!(
        sent.parse_json()["data"]["SESSION_PARAMETERS"],
        json!({ "ROLE": "ANALYST" })
    );

    for authorization in [BEARER, SESSION] {
        let statement =
            |body| create_request("POST /api/v2/statements", &[authorization, JSON], body);
        for body in [
            r#"{"statement":"s"}"#,
            r#"{"statement":"s","Role":"ACCOUNTADMIN"}"#,
        ] {
            assert_eq!(
                statement(body).forward(&authorizer).unwrap().parse_json(),
                json!({ "statement": "s", "role": "ANALYST" })
            );
        }
        assert_eq!(
            statement(r#"{"role":"<P>"}"#).get_refusal_reason(&authorizer),
            Some(PlaceholderMisuse)
        );
    }
    let by_header = create_request(
        "GET /api/v2/databases",
        &[SESSION, "X-Snowflake-Role: ACCOUNTADMIN"],
        "",
    );
    assert_eq!(
        by_header.get_refusal_reason(&authorizer),
        Some(RouteNotAllowed)
    );
}

#[test]
fn renewal_cannot_issue_other_tokens() {
    for (body, refusal) in [
        (
            r#"{"oldSessionToken":"SESSION1","requestType":"RENEW"}"#,
            None,
        ),
        (
            r#"{"oldSessionToken":"SESSION1","requestType":"ISSUE"}"#,
            Some(RouteNotAllowed),
        ),
        (r#"{"oldSessionToken":"SESSION1"}"#, Some(RouteNotAllowed)),
        (
            r#"{"requestType":"RENEW","REQUESTTYPE":"ISSUE"}"#,
            Some(MalformedRequest),
        ),
        (
            r#"{"oldSessionToken":"theirs","requestType":"RENEW"}"#,
            Some(ForeignCredential),
        ),
    ] {
        let renewal = create_request("POST /session/token-request", &[SESSION, JSON], body);
        assert_eq!(
            renewal.get_refusal_reason(&create_account_authorizer("")),
            refusal,
            "{body}"
        );
    }
}

#[test]
fn account_rules_apply_to_every_host_spelling_despite_wildcard() {
    let underscored = "acme_analytics.snowflakecomputing.com";
    let statement = Message::new("POST /api/v2/statements", underscored, &[BEARER], "");
    let sent = statement.forward(&create_account_authorizer("")).unwrap();
    assert_eq!(sent.get_header(HOST), ACCOUNT_HOST);

    let beside = create_account_authorizer("[allow]\nhosts = [\"*.snowflakecomputing.com\"]");
    let minting = Message::new("POST /oauth/token-request", underscored, &[SESSION], "");
    assert_eq!(minting.get_refusal_reason(&beside), Some(RouteNotAllowed));
}

#[test]
fn size_limits_apply_before_and_after_decompression() {
    let authorizer = create_account_authorizer(
        "[limits]\nsnowflake_body_bytes = 4096\nparsed_body_bytes = 2048\nheader_bytes = 8192",
    );
    let query = |headers: &[&str], length| {
        create_request(
            "POST /queries/v1/query-request",
            headers,
            &"a".repeat(length),
        )
        .get_refusal_reason(&authorizer)
    };
    for headers in [&[SESSION][..], &[SESSION, "Content-Encoding: gzip"]] {
        assert_eq!(query(headers, 4096), None);
        assert_eq!(query(headers, 4097), Some(RequestTooLarge));
    }
    assert_eq!(
        query(&[&format!("X: {}", "a".repeat(8192))], 0),
        Some(RequestTooLarge)
    );
    assert_eq!(
        create_login(&format!(",\"X\":\"{}\"", "a".repeat(2048))).get_refusal_reason(&authorizer),
        Some(RequestTooLarge)
    );
    for coding in ["snappy", "br", "gzip, gzip", "deflate"] {
        assert_eq!(
            query(&[&format!("Content-Encoding: {coding}")], 9),
            Some(MalformedRequest),
            "{coding}"
        );
    }
}

#[test]
fn storage_allows_only_result_urls_and_stages() {
    let authorizer =
        create_account_authorizer("stages = [\"https://b.s3.mock.test/stages/mine/\"]");
    let forward_to_storage =
        |line: &str, body| Message::new(line, "b.s3.mock.test", &[], body).forward(&authorizer);
    assert!(forward_to_storage(&format!("GET {RESULT_URL}"), "").is_ok());
    assert!(forward_to_storage("PUT /stages/mine/a.csv", "rows").is_ok());
    for (line, body) in [
        (format!("PUT {RESULT_URL}"), ""),
        (format!("GET {RESULT_URL}"), "data"),
        (format!("GET {RESULT_URL}&data"), ""),
        ("PUT /stages/mine/../theirs/a.csv".into(), ""),
        ("PUT /stages/mine-too/a.csv".into(), ""),
        ("PUT /stages/mine/a.csv".into(), "<P>"),
    ] {
        assert!(forward_to_storage(&line, body).is_err(), "{line}");
    }
    let with_body = forward_to_storage(&format!("GET {RESULT_URL}"), "data").unwrap_err();
    assert_eq!(
        (with_body.reason, with_body.remedy),
        (RouteNotAllowed, None)
    );
    let refusal = forward_to_storage("PUT /stages/theirs/a.csv", "").unwrap_err();
    assert!(
        refusal
            .message
            .contains("https://b.s3.mock.test/stages/theirs/"),
        "{refusal}"
    );
}
