//! Which responses are sealed, and in which formats.

use super::*;

#[test]
fn default_seals_only_successful_token_reply_to_request_with_credential() {
    let (api, reply) = (create_api(""), create_token_reply());
    for path in [
        "/token",
        "/a/access_token",
        "/Token/",
        "/t%6fken",
        "/token.json",
    ] {
        let sealed = seal(&api, &post(path, &[BEARER], ""), &reply);
        assert_stands_for_issued(&api, HOST, &sealed.get_string("/access_token"));
    }
    for request in [
        post("/token", &[], ""),
        post("/tokens", &[BEARER], ""),
        post("/token/x", &[BEARER], ""),
        Message::new("GET /token", HOST, &[BEARER], ""),
    ] {
        assert_eq!(seal(&api, &request, &reply), reply);
    }
    let request = post("/token", &[BEARER], "");
    for unsealed in [
        Reply::new(502, &[], "<html>"),
        Reply::ok(json!({ "data": { "access_token": ISSUED } })),
        Reply::ok(json!({ "access_token": "", "refresh_token": null })),
    ] {
        assert_eq!(seal(&api, &request, &unsealed), unsealed);
    }
    assert_eq!(seal(&create_api("seal = []"), &request, &reply), reply);
    assert_ne!(seal(&create_api(LOGIN_RULE), &request, &reply), reply);
}

#[test]
fn other_spelling_of_route_gets_unusable_handle() {
    let api = create_api(LOGIN_RULE);
    let reply = Reply::ok(json!({ "access_token": ISSUED, "session": { "id": ISSUED } }));
    for (path, pointer) in [
        ("/token;x", "/access_token"),
        ("/token/x/..", "/access_token"),
        ("/a%2Ftoken", "/access_token"),
        ("/LOGIN", "/session/id"),
        ("/login.json", "/session/id"),
        ("/x/../login", "/session/id"),
    ] {
        let sealed = seal(&api, &post(path, &[BEARER], ""), &reply);
        assert_unusable(&api, &sealed.get_string(pointer), "didn't spell its path");
    }
}

#[test]
fn method_override_does_not_skip_sealing() {
    let (plain, api) = (
        create_api(""),
        create_api("seal = { route = 'GET /me', json = 'id' }"),
    );
    for request in [
        post("/me?_method=GET", &[BEARER], ""),
        post("/me", &[BEARER, FORM], "_method=GET"),
    ] {
        assert_eq!(request.get_refusal_reason(&plain), None);
        assert_eq!(
            request.get_refusal_reason(&api),
            Some(Reason::MalformedRequest)
        );
    }
    let request = Message::new("GET /token?_method=POST", HOST, &[BEARER], "");
    assert!(
        !seal(&plain, &request, &create_token_reply())
            .body
            .contains(ISSUED)
    );
}

#[test]
fn form_reply_is_sealed_and_unreadable_reply_is_stopped() {
    let (api, request) = (create_api(""), post("/token", &[BEARER], ""));
    let form = "scope=a&access_token=issued-7Hq2xK9%2FmP4vT%2Bw8Zc&x=1";
    let sealed = seal(&api, &request, &Reply::ok(form)).body;
    let handle = sealed.strip_prefix("scope=a&access_token=").unwrap();
    assert_stands_for_issued(&api, HOST, handle.strip_suffix("&x=1").unwrap());
    for body in [
        format!("<OAuth><access_token>{ISSUED}</access_token></OAuth>"),
        format!("callback({{\"access_token\":\"{ISSUED}\"}})"),
        format!("{{\"access_token\":[\"{ISSUED}\"]}}"),
        format!("{{\"access_token\":\"{ISSUED}"),
        format!("{{'access_token':'{ISSUED}'}}"),
        format!("{{\"access_token\":\"{ISSUED}{}\"}}", "x".repeat(40_000)),
        "{\"access_token\":1234}".to_owned(),
        ISSUED.to_owned(),
    ] {
        let (sealed, refusal) = seal_in_chunks(&api, &request, &Reply::ok(&body), 5);
        assert!(refusal.unwrap().message.contains("can't be read"));
        assert!(!sealed.body.contains("7Hq2") && !sealed.body.contains("1234"));
    }
}

#[test]
fn presets_seal_issued_credentials() {
    for (name, host, line, body, pointer) in [
        (
            "github",
            "api.github.com",
            "POST /repos/acme/app",
            json!({ "temp_clone_token": ISSUED }),
            "/temp_clone_token",
        ),
        (
            "github",
            "api.github.com",
            "GET /repos/acme/app",
            json!({ "temp_clone_token": ISSUED }),
            "/temp_clone_token",
        ),
        (
            "github",
            "api.github.com",
            "POST /repos/a/b/forks",
            json!({ "parent": { "temp_clone_token": ISSUED } }),
            "/parent/temp_clone_token",
        ),
        (
            "gitlab",
            "gitlab.com",
            "GET /api/v4/projects/acme%2Fapp",
            json!({ "runners_token": ISSUED }),
            "/runners_token",
        ),
        (
            "gitlab",
            "gitlab.com",
            "GET /api/v4/projects",
            json!([{ "runners_token": ISSUED }]),
            "/0/runners_token",
        ),
        (
            "huggingface",
            "huggingface.co",
            "GET /api/datasets/a/b/jwt",
            json!({ "token": ISSUED }),
            "/token",
        ),
    ] {
        let request = Message::new(line, host, &[BEARER], "");
        let sealed = seal(&create_preset(name), &request, &Reply::ok(body));
        assert!(sealed.get_string(pointer).starts_with("handle_"), "{line}");
    }
    let file = Message::new(
        "GET /repos/a/b/contents/repos/c/d",
        "api.github.com",
        &[BEARER],
        "",
    );
    let reply = Reply::ok(json!({ "temp_clone_token": ISSUED }));
    assert_eq!(seal(&create_preset("github"), &file, &reply), reply);

    let hub = create_preset("huggingface");
    let line = "GET /api/models/a/b/xet-write-token/refs%2Fpr%2F1";
    let request = Message::new(line, "huggingface.co", &[BEARER], "");
    let sealed = seal(&hub, &request, &Reply::ok(json!({ "accessToken": ISSUED })));
    let (handle, storage) = (sealed.get_string("/accessToken"), "cas-server.xethub.hf.co");
    assert_stands_for_issued(&hub, storage, &handle);
    assert!(send_bearer(&hub, "huggingface.co", &handle).is_err());
    assert!(send_bearer(&hub, storage, PLACEHOLDER).is_err());
    assert!(send_bearer(&hub, storage, "theirs").is_err());
}
