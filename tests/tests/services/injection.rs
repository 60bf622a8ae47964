//! The fields that get the token, and the refusal of a placeholder anywhere else.

use super::*;

#[test]
fn token_is_injected_into_each_field_type() {
    let env = TestEnv::new();
    let (engine, api) = (Engine::start(&env), start_server(&env, &[HOST]));
    let inject = "inject = ['bearer', 'basic', { header = 'X-Key' }, { query = 'key' },
        { header = 'X-Auth', scheme = 'Token' }, { json = 'auth.key', route = 'POST /login' }]";
    let sandbox = attach_sandbox(&env, &engine, inject, &[&api]);
    let placeholder = sandbox.env("API_TOKEN");
    assert_eq!(placeholder.len(), 72);

    for mut client in [sandbox.http1(HOST), sandbox.http2(HOST)] {
        type Form = fn(&str) -> String;
        let forms: [(&str, Form); 5] = [
            ("authorization", |key| format!("Bearer {key}")),
            ("authorization", |key| format_basic(&format!("{key}:"))),
            ("authorization", |key| format_basic(&format!("git:{key}"))),
            ("x-key", str::to_owned),
            ("x-auth", |key| format!("Token {key}")),
        ];
        for (name, form) in forms {
            let reply = client.call("GET", "/", &[(name, &form(placeholder))], "");
            assert_eq!(reply.text(), "hello");
            assert_eq!(get_last_request(&api).header(name), Some(&*form(TOKEN)));
        }

        client.get(&format!("/x?a=%20+&key={placeholder}&b"));
        assert_eq!(
            get_last_request(&api).uri.query(),
            Some("a=%20+&key=real%2Btoken%2F7Hq2%3D&b")
        );

        let body = |key: &str| json!({ "auth": { "key": key }, "note": "é" });
        let json_type = [("content-type", "application/json")];
        client.call("POST", "/login", &json_type, body(placeholder).to_string());
        assert_eq!(get_last_request(&api).json(), body(TOKEN));
    }

    let events = engine
        .audit()
        .wait_for_count(14, |event| event["decision"] == "injected");
    assert_eq!(events.len(), 14);
    assert!(!engine.audit().text().contains("7Hq2"));
}

#[test]
fn misplaced_placeholder_and_foreign_credential_are_refused() {
    let env = TestEnv::new();
    let (engine, api) = (Engine::start(&env), start_server(&env, &[HOST]));
    let inject = "inject = [{ header = 'X-Key' }, { basic = 'password' }, { query = 'key' }]";
    let sandbox = attach_sandbox(&env, &engine, inject, &[&api]);
    let placeholder = sandbox.env("API_TOKEN");
    let call = |method, path: &str, headers: &[(&str, &str)]| {
        sandbox.http1(HOST).call(method, path, headers, "")
    };

    for reply in [
        call("GET", &format!("/{placeholder}"), &[("x-key", placeholder)]),
        call("GET", &format!("/?q={placeholder}"), &[]),
        call(
            "GET",
            &format!("/?key={placeholder}&key={placeholder}"),
            &[],
        ),
        call(
            "GET",
            "/",
            &[("x-key", placeholder), ("x-note", placeholder)],
        ),
        call("GET", "/", &[("x-key", &format!("{placeholder}!"))]),
        call(
            "GET",
            "/",
            &[("authorization", &format!("Bearer {placeholder}"))],
        ),
        call(
            "GET",
            "/",
            &[("authorization", &format_basic(&format!("{placeholder}:")))],
        ),
        call("TRACE", "/", &[("x-key", placeholder)]),
    ] {
        reply.assert_refused("placeholder_misuse");
    }
    for reply in [
        call("GET", "/", &[("x-key", "theirs")]),
        call("GET", "/?key=theirs", &[("x-key", placeholder)]),
        call("GET", "/", &[("authorization", "Bearer theirs")]),
        call("GET", "/", &[("authorization", &format_basic("me:theirs"))]),
    ] {
        reply.assert_refused("foreign_credential");
    }
    assert!(api.requests().is_empty());

    assert_eq!(call("GET", "/", &[]).text(), "hello");
    assert!(!format!("{:?}", get_last_request(&api)).contains(TOKEN));
    engine
        .audit()
        .wait_for(|event| event["decision"] == "forwarded");
}

#[test]
fn json_injection_requires_matching_route_and_unambiguous_body() {
    let env = TestEnv::new();
    let (engine, api) = (Engine::start(&env), start_server(&env, &[HOST]));
    let inject = "inject = { json = 'key', route = 'POST /login' }";
    let sandbox = attach_sandbox(&env, &engine, inject, &[&api]);
    let post = |path, media_type, body: &str| {
        let body = body.replace('$', sandbox.env("API_TOKEN"));
        sandbox
            .http1(HOST)
            .call("POST", path, &[("content-type", media_type)], body)
    };
    let json_type = "application/json";
    for (path, media_type, body, reason) in [
        ("/notes", json_type, r#"{"key":"$"}"#, "placeholder_misuse"),
        (
            "/notes/../login",
            json_type,
            r#"{"key":"$"}"#,
            "placeholder_misuse",
        ),
        (
            "/login",
            json_type,
            r#"{"key":"$","echo":"$"}"#,
            "placeholder_misuse",
        ),
        (
            "/login",
            json_type,
            r#"{"key":"theirs"}"#,
            "foreign_credential",
        ),
        (
            "/login",
            json_type,
            r#"{"key":"$","KEY":"x"}"#,
            "malformed_request",
        ),
        ("/login", json_type, r#"{"key":"$""#, "malformed_request"),
        (
            "/login",
            "text/plain",
            r#"{"key":"$"}"#,
            "malformed_request",
        ),
    ] {
        post(path, media_type, body).assert_refused(reason);
    }
    assert!(api.requests().is_empty());
    post("/login", json_type, r#"{"key":"$"}"#);
    assert_eq!(get_last_request(&api).json()["key"], TOKEN);
}

#[test]
fn inert_placeholders_apply_only_to_bodies_of_one_service() {
    let env = TestEnv::new();
    let (engine, api) = (
        Engine::start(&env),
        start_server(&env, &[HOST, "api.openai.com"]),
    );
    let extra_toml =
        "inject = 'bearer'\ninert_placeholders = true\n[service.openai]\ntoken.file = 'token'";
    let sandbox = attach_sandbox(&env, &engine, extra_toml, &[&api]);
    let (lenient, strict) = (sandbox.env("API_TOKEN"), sandbox.env("OPENAI_API_KEY"));
    let history = format!("API_TOKEN={lenient} OPENAI_API_KEY={strict}");
    let send = |key, url: &str| sandbox.curl(&["--oauth2-bearer", key, "--data", &history, url]);

    let refused = send(strict, "https://api.openai.com/v1/responses");
    refused.assert_refused("placeholder_misuse");
    let message = refused.json()["error"]["message"].to_string();
    assert!(
        message.contains("body") && message.contains("inert_placeholders"),
        "{message}"
    );
    send(lenient, &format!("https://{HOST}/?q={strict}")).assert_refused("placeholder_misuse");
    assert!(api.requests().is_empty());

    assert_eq!(send(lenient, &format!("https://{HOST}/")).text(), "hello");
    assert_eq!(get_last_request(&api).text(), history);
    assert_eq!(
        get_last_request(&api).header("authorization"),
        Some(&*format!("Bearer {TOKEN}"))
    );
}

#[test]
fn presets_inject_token_and_use_vendor_error_format() {
    let bearer = ("authorization", "Bearer ");
    let presets = [
        (
            "anthropic",
            "api.anthropic.com",
            "ANTHROPIC_API_KEY",
            ("x-api-key", ""),
            "/error/message",
        ),
        (
            "gemini",
            "generativelanguage.googleapis.com",
            "GEMINI_API_KEY",
            ("x-goog-api-key", ""),
            "/error/message",
        ),
        (
            "github",
            "uploads.github.com",
            "GH_TOKEN",
            ("authorization", "token "),
            "/message",
        ),
        (
            "gitlab",
            "gitlab.com",
            "GITLAB_TOKEN",
            ("private-token", ""),
            "/message",
        ),
        (
            "huggingface",
            "huggingface.co",
            "HF_TOKEN",
            bearer,
            "/error",
        ),
        (
            "linear",
            "api.linear.app",
            "LINEAR_API_KEY",
            ("authorization", ""),
            "/errors/0/message",
        ),
        (
            "notion",
            "api.notion.com",
            "NOTION_TOKEN",
            bearer,
            "/message",
        ),
        (
            "openai",
            "api.openai.com",
            "OPENAI_API_KEY",
            bearer,
            "/error/message",
        ),
        ("slack", "slack.com", "SLACK_BOT_TOKEN", bearer, "/error"),
        (
            "stripe",
            "api.stripe.com",
            "STRIPE_API_KEY",
            bearer,
            "/error/message",
        ),
    ];
    let env = TestEnv::new();
    let (engine, api) = (
        Engine::start(&env),
        start_server(&env, &presets.map(|preset| preset.1)),
    );
    let tables = presets.map(|(name, ..)| {
        env.write(name, format!("real-token-of-{name}"));
        format!("[service.{name}]\ntoken.file = '{name}'\n")
    });
    let sandbox = engine.create_sandbox(&env.write_policy(&tables.concat(), &[&api]));

    for (name, host, variable, (header, scheme), message_pointer) in presets {
        let placeholder = sandbox.env(variable);
        let mut client = sandbox.http2(host);
        client.call(
            "GET",
            "/",
            &[(header, &format!("{scheme}{placeholder}"))],
            "",
        );
        assert_eq!(
            get_last_request(&api).header(header),
            Some(&*format!("{scheme}real-token-of-{name}"))
        );
        let refusal = client.get(&format!("/{placeholder}")).json();
        let message = refusal
            .pointer(message_pointer)
            .and_then(|value| value.as_str());
        assert!(
            message.is_some_and(|text| text.contains("placeholder was found")),
            "{refusal}"
        );
    }
}
