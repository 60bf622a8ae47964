//! A handle is usable only if the service issued its value for the sandbox's own credential.

use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine as _};

use super::*;

#[test]
fn own_grant_gets_usable_handle() {
    let api = create_api("");
    for (media_type, body) in [
        (
            FORM,
            "grant_type=client_credentials&client_id=app&scope=token+key",
        ),
        (
            JSON,
            r#"{"audience":"code","token_type":"jwt","secret":null,"key":""}"#,
        ),
    ] {
        let sealed = seal(
            &api,
            &post("/token", &[BEARER, media_type], body),
            &create_token_reply(),
        );
        assert_stands_for_issued(&api, HOST, &sealed.get_string("/access_token"));
    }
}

#[test]
fn token_for_foreign_grant_is_unusable_until_route_is_listed() {
    let multipart = "--b\r\nContent-Disposition: form-data; name=\"code\"\r\n\r\nx\r\n--b--";
    for request in [
        post(
            "/token",
            &[BEARER, FORM],
            "grant_type=refresh_token&refresh_token=theirs",
        ),
        post("/token", &[BEARER, FORM], "username=eve&Pass%77ord=x"),
        post("/token?code=theirs", &[BEARER], ""),
        post(
            "/token",
            &[BEARER, FORM],
            "client_id=eve&client_secret=theirs",
        ),
        post("/token", &[BEARER, FORM], "client_assertion[]=theirs"),
        post(
            "/token",
            &[BEARER, JSON],
            r#"{"auth":{"apiKey":"theirs"},"auth":1}"#,
        ),
        post("/token", &[BEARER, JSON], "{\"c\\u006fde\":\"theirs\"}"),
        post(
            "/token",
            &[BEARER, "Content-Type: multipart/form-data; boundary=b"],
            multipart,
        ),
    ] {
        let api = create_api("");
        let handle = seal(&api, &request, &create_token_reply()).get_string("/access_token");
        let remedy = assert_unusable(&api, &handle, "somebody else's")
            .remedy
            .unwrap();
        let api = create_api(remedy.strip_prefix("[service.api] ").unwrap());
        let handle = seal(&api, &request, &create_token_reply()).get_string("/access_token");
        assert_stands_for_issued(&api, HOST, &handle);
    }
}

#[test]
fn value_that_sandbox_sent_is_not_sealed_in_any_encoding() {
    let api = create_api(LOGIN_RULE);
    let escape = |format: fn(u8) -> String| ISSUED.bytes().map(format).collect::<String>();
    let reply = Reply::ok(json!({ "session": { "id": ISSUED } }));
    for encoded in [
        ISSUED.to_owned(),
        ISSUED.to_uppercase(),
        escape(|it| format!("%{it:02x}")),
        escape(|it| format!("%25{it:02X}")),
        escape(|it| format!("\\u{it:04x}")),
        escape(|it| format!("&#{it};")),
        escape(|it| format!("{it:02x}")),
        escape(|it| format!("{}\0", it as char)),
        "quoted-printable".to_owned() + &escape(|it| format!("={it:02X}")),
        BASE64_STANDARD.encode(format!("user:{ISSUED}")),
        BASE64_URL_SAFE_NO_PAD.encode(ISSUED),
    ] {
        assert_eq!(
            seal(&api, &post("/login", &[BEARER], &encoded), &reply),
            reply,
            "{encoded}"
        );
    }
    for request in [
        post(&format!("/login?x={ISSUED}"), &[BEARER], ""),
        post("/login", &[BEARER, &format!("Cookie: a={ISSUED}")], ""),
    ] {
        assert_eq!(seal(&api, &request, &reply), reply);
    }
    let encoded = Reply::ok(json!({ "session": { "id": BASE64_STANDARD.encode(ISSUED) } }));
    assert_eq!(
        seal(&api, &post("/login", &[BEARER], ISSUED), &encoded),
        encoded
    );

    let prefix = post("/login", &[BEARER], &ISSUED[..ISSUED.len() - 3]);
    assert_stands_for_issued(
        &api,
        HOST,
        &seal(&api, &prefix, &reply).get_string("/session/id"),
    );
}

#[test]
fn unread_request_body_gets_unusable_handle() {
    let api = create_api(LOGIN_RULE);
    let reply = Reply::ok(json!({ "session": { "id": ISSUED } }));
    for request in [
        post("/login", &[BEARER], &" ".repeat(2 << 20)),
        post(
            "/login",
            &[BEARER, "Content-Type: text/plain; charset=IBM037"],
            "x",
        ),
        post("/login", &[BEARER], &format!("%{}41", "25".repeat(20))),
    ] {
        let handle = seal(&api, &request, &reply).get_string("/session/id");
        assert_unusable(&api, &handle, "could be an echo");
    }
}
