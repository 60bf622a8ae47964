//! The fields, routes and hosts that accept a handle.

use super::*;

#[test]
fn refresh_handle_works_only_on_issuing_route() {
    let api = create_api("");
    let sealed = seal(&api, &post("/token", &[BEARER], ""), &create_token_reply());
    let handle = sealed.get_string("/refresh_token");
    let form = format!("grant_type=refresh_token&refresh_token={handle}");
    let document = json!({ "refresh_token": handle }).to_string();
    for (media_type, body) in [(FORM, &form), (JSON, &document)] {
        let refresh = post("/token", &[media_type], body);
        let sent = refresh.forward(&api).unwrap().format_text();
        assert!(sent.contains("refresh-5b1d9e7720c4aa"), "{sent}");
        let renewed = seal(&api, &refresh, &create_token_reply());
        assert_stands_for_issued(&api, HOST, &renewed.get_string("/access_token"));
        for path in ["/other/token", "/notes", "/signin"] {
            assert!(
                post(path, &[media_type], body)
                    .get_refusal_reason(&api)
                    .is_some()
            );
        }
    }
    assert_unusable(&api, &handle, "only on the route that issued it");
    let access_handle = sealed.get_string("/access_token");
    for body in [
        format!("state={handle}"),
        format!("refresh_token={access_handle}"),
        "refresh_token=<P>".to_owned(),
        format!("refresh_token=<P>&state={handle}"),
    ] {
        let refusal = post("/token", &[FORM], &body).get_refusal_reason(&api);
        assert_eq!(refusal, Some(Reason::PlaceholderMisuse), "{body}");
    }
    let repeated = post("/token", &[FORM], &format!("{form}&refresh_token=mine"));
    assert_eq!(
        repeated.get_refusal_reason(&api),
        Some(Reason::ForeignCredential)
    );
}

#[test]
fn login_cookie_is_sealed_and_renewed() {
    let api = create_api("");
    let header = format!("sid={ISSUED}; Path=/; httponly");
    let reply = Reply::new(
        302,
        &[("set-cookie", &header), ("set-cookie", "theme=dark")],
        "",
    );
    assert_eq!(seal(&api, &post("/v1", &[BEARER], ""), &reply), reply);
    let mut sealed = seal(
        &api,
        &post("/signin", &[JSON], "{\"password\":\"<P>\"}"),
        &reply,
    );
    for body in [String::new(), " ".repeat(2 << 20)] {
        assert!(sealed.headers[0].1.ends_with("; Path=/; httponly"));
        assert_eq!(sealed.headers[1].1, "theme=dark");
        let cookies = format!("Cookie: theme=dark; {}", sealed.get_cookie());
        let request = post("/v1", &[&cookies], &body);
        let sent = request.forward(&api).unwrap();
        assert_eq!(
            sent.get_header("cookie"),
            format!("sid={ISSUED}; theme=dark")
        );
        for misplaced in [
            post("/v1", &[&cookies.replace("sid=", "note=")], ""),
            post("/v1", &[&cookies.replace("theme=dark", "sid=<P>")], ""),
            Message::new("GET /", "other.example.com", &[&cookies], ""),
        ] {
            assert_eq!(
                misplaced.get_refusal_reason(&api),
                Some(Reason::PlaceholderMisuse)
            );
        }
        sealed = seal(&api, &request, &reply);
        assert!(!sealed.get_cookie().contains(ISSUED));
    }
    let cookie = format!("Cookie: {}", sealed.get_cookie());
    assert!(post("/v1", &[&cookie], "").forward(&api).is_ok());
    assert_unusable(&api, &sealed.get_cookie()["sid=".len()..], "is a cookie");
}

#[test]
fn refusal_gives_line_that_accepts_handle() {
    let log_in = |api: &Authorizer| {
        let request = post("/token", &["X-Key: <P>"], "");
        seal(api, &request, &create_token_reply()).get_string("/access_token")
    };
    let create = |keys: &str| {
        let table = format!("[service.api]\nhosts = '{HOST}'\n{keys}");
        let routes = "routes.allow = 'GET /v1'";
        create_authorizer(
            &table,
            &format!("[allow]\nhosts = [{{ host = 'other.example.com', {routes} }}]"),
        )
    };
    let inject = "inject = { header = 'X-Key' }";
    let api = create(inject);
    let get_line = |host| {
        let refusal = send_bearer(&api, host, &log_in(&api)).unwrap_err();
        assert_eq!(refusal.reason, Reason::PlaceholderMisuse);
        refusal.remedy.unwrap().replace("[service.api] ", "")
    };
    let changed = create(&get_line(HOST));
    assert_stands_for_issued(&changed, HOST, &log_in(&changed));

    let other = "other.example.com";
    let changed = create(&format!("{inject}\n{}", get_line(other)));
    let handle = log_in(&changed);
    assert_stands_for_issued(&changed, other, &handle);
    for (line, host, header, expected) in [
        (
            "GET /v1",
            other,
            "X-Key: <P>",
            Some(Reason::PlaceholderMisuse),
        ),
        ("GET /v1", other, "Authorization: Bearer theirs", None),
        (
            "GET /v1",
            HOST,
            &format!("X-Key: {handle}"),
            Some(Reason::PlaceholderMisuse),
        ),
        (
            "GET /v2",
            other,
            &format!("X-Key: {handle}"),
            Some(Reason::RouteNotAllowed),
        ),
    ] {
        assert_eq!(
            Message::new(line, host, &[header], "").get_refusal_reason(&changed),
            expected
        );
    }
}
