//! The methods, paths, schemes and ports of a service.

use super::*;

#[test]
fn routes_restrict_service_to_one_repository() {
    let env = TestEnv::new();
    let (engine, api) = (Engine::start(&env), start_server(&env, &[HOST]));
    let extra_toml = "inject = 'bearer'
        routes = { allow = ['GET|POST /acme/app/**'], deny = ['POST /acme/app/keys'] }";
    let sandbox = attach_sandbox(&env, &engine, extra_toml, &[&api]);
    let bearer = format!("Bearer {}", sandbox.env("API_TOKEN"));
    let call = |method, path| {
        sandbox
            .http2(HOST)
            .call(method, path, &[("authorization", &bearer)], "")
    };

    for (method, path, reason) in [
        ("GET", "/acme/other", "route_not_allowed"),
        ("DELETE", "/acme/app", "route_not_allowed"),
        ("POST", "/acme/app//%4Beys/", "route_not_allowed"),
        ("GET", "/acme/app/../other", "malformed_request"),
        ("GET", "/acme/app/..%2Fother", "malformed_request"),
        ("POST", "/acme/app?_method=DELETE", "malformed_request"),
    ] {
        call(method, path).assert_refused(reason);
    }
    let overriding = [("x-http-method-override", "DELETE")];
    let reply = sandbox
        .http1(HOST)
        .call("POST", "/acme/app", &overriding, "");
    reply.assert_refused("malformed_request");
    assert!(api.requests().is_empty());

    assert_eq!(call("GET", "/acme/app/branches/a%2Fb").text(), "hello");
    assert_eq!(get_last_request(&api).path(), "/acme/app/branches/a%2Fb");
}

#[test]
fn service_requires_tls_and_configured_port() {
    let env = TestEnv::new();
    let (engine, api) = (
        Engine::start(&env),
        start_server(&env, &[HOST, "other.test"]),
    );
    let extra_toml = "inject = 'bearer'
        [service.other]
        hosts = ['other.test:8443']
        inject = 'bearer'
        token.file = 'token'";
    let sandbox = attach_sandbox(&env, &engine, extra_toml, &[&api]);
    let get = |variable, url| sandbox.try_curl(&["--oauth2-bearer", sandbox.env(variable), url]);

    let plain = get("API_TOKEN", "http://api.example.com/").unwrap();
    plain.assert_refused("placeholder_misuse");
    let plain = sandbox.curl(&["http://api.example.com/"]);
    plain.assert_refused("host_not_allowed");
    let wrong_service = get("API_TOKEN", "https://other.test:8443/").unwrap();
    wrong_service.assert_refused("placeholder_misuse");
    let wrong_port = sandbox.curl(&["https://other.test/"]);
    wrong_port.assert_refused("host_not_allowed");
    assert!(api.requests().is_empty());

    assert_eq!(
        get("OTHER_TOKEN", "https://other.test:8443/")
            .unwrap()
            .text(),
        "hello"
    );
    assert_eq!(
        get_last_request(&api).header("authorization"),
        Some(&*format!("Bearer {TOKEN}"))
    );
}

#[test]
fn body_method_override_is_refused_at_any_size_and_coding() {
    let env = TestEnv::new();
    let (engine, api) = (Engine::start(&env), start_server(&env, &[HOST]));
    let keys = "inject = 'bearer'\nroutes.deny = 'DELETE /**'\n";
    let formats = [
        ("application/x-www-form-urlencoded", "a=PADDING&NAME=DELETE"),
        ("application/json", r#"{"a":"PADDING","NAME":"DELETE"}"#),
        (
            "multipart/form-data; boundary=B",
            "PADDING\r\n--B\r\nContent-Disposition: form-data; name=\"NAME\"\r\n\r\nDELETE\r\n--B--",
        ),
    ];
    for extra_keys in ["", "inert_placeholders = true"] {
        let sandbox = attach_sandbox(&env, &engine, &format!("{keys}{extra_keys}"), &[&api]);
        for (media_type, template) in formats {
            for (padding_bytes, coding) in
                [(1, "identity"), (300_000, "identity"), (300_000, "gzip")]
            {
                let post = |name: &str| {
                    let body = template.replace("NAME", name);
                    let mut body = body
                        .replace("PADDING", &"x".repeat(padding_bytes))
                        .into_bytes();
                    if coding == "gzip" {
                        body = interceptor_proxy::scan::ContentEncoding::GZIP
                            .encode(&body)
                            .unwrap();
                    }
                    let headers = [("content-type", media_type), ("content-encoding", coding)];
                    let headers = &headers[..if coding == "gzip" { 2 } else { 1 }];
                    sandbox
                        .http1(HOST)
                        .call("POST", &format!("/{name}"), headers, body)
                };
                assert_eq!(post("action").text(), "hello");
                post("_method").assert_refused("malformed_request");
            }
        }
    }
    assert!(
        api.requests()
            .iter()
            .all(|request| request.path() == "/action")
    );
}
