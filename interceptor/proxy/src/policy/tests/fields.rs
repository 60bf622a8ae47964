use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine as _};

use super::*;

fn format_service(name: &str, keys: &str) -> String {
    format!("[service.{name}]\nhosts = 'a.test'\ntoken.env = 'T'\n{keys}\n")
}

#[test]
fn invalid_field_or_ref_pattern_is_rejected() {
    for (keys, expected) in [
        ("inject = { form = 'k' }", "`form` requires one `route`"),
        (
            "inject = { form = 'k', route = 'POST /**' }",
            "`form` requires one `route`",
        ),
        (
            "inject = { form = 'k', route = 'POST b.test/a' }",
            "isn't in `hosts`",
        ),
        (
            "inject = { cookie = 'k', route = 'POST /a' }",
            "`route` requires",
        ),
        ("inject = { cookie = 'k=v' }", "only a cookie's name"),
        ("inject = { cookie = 'k', query = 'k' }", "exactly one of"),
        ("inject = { path = '/bot/**' }", "with one {token}"),
        ("inject = { path = '/{token}/{token}' }", "with one {token}"),
        ("inject = { path = '/**/{token}' }", "fixed position"),
        ("inject = { path = '/*{token}' }", "fixed position"),
        ("inject = { path = '/a//{token}' }", "can't have `//`"),
        ("inject = { path = '/a?k={token}' }", "not a query"),
        (
            "inject = 'bearer'\nplaceholder_format = 'jwt'\nplaceholder_prefix = 'a'",
            "remove one key",
        ),
        (
            "inject = 'basic'\ngit_push = ['agent/*']",
            "a full ref name",
        ),
        (
            "inject = 'basic'\ngit_push = ['refs/heads/**']",
            "at most one `*`",
        ),
        (
            "inject = 'basic'\ngit_push = []\n[allow]\ntcp = ['a.test:22']",
            "would bypass `git_push`",
        ),
        (
            "inject = 'basic'\ngit_push = []\n[allow]\ntcp = ['ssh.a.test:443']",
            "would bypass",
        ),
    ] {
        let error = format_service("a", keys).parse::<Policy>().unwrap_err();
        assert!(error.to_string().contains(expected), "{keys}: {error}");
    }
    let other_host = "inject = 'basic'\ngit_push = []\n[allow]\ntcp = ['data.test:22']";
    parse_policy(&format_service("a", other_host));
}

#[test]
fn services_share_host_only_with_different_fields() {
    for (first, second, is_valid) in [
        ("'bearer'", "{ header = 'X-Key' }", true),
        (
            "'bearer'",
            "{ header = 'authorization', scheme = 'BEARER' }",
            false,
        ),
        ("{ header = 'X-Key' }", "{ header = 'x-key' }", false),
        ("{ basic = 'user' }", "{ basic = 'password' }", true),
        ("{ basic = 'user' }", "'basic'", false),
        ("{ cookie = 'k' }", "{ query = 'k' }", true),
        ("{ query = 'api_key' }", "{ query = 'API.KEY' }", false),
        (
            "{ query = 'k' }",
            "{ form = 'k', route = 'POST /a' }",
            false,
        ),
        (
            "{ json = 'k', route = 'POST /a' }",
            "{ json = 'k', route = 'POST /b' }",
            true,
        ),
        (
            "{ json = 'k', route = 'POST /a' }",
            "{ json = 'k', route = 'POST /*' }",
            false,
        ),
        ("{ path = '/a/{token}' }", "{ path = '/b/{token}' }", true),
        (
            "{ path = '/{token}/**' }",
            "{ path = '/bot{token}' }",
            false,
        ),
    ] {
        let text = format_service("a", &format!("inject = {first}"))
            + &format_service("b", &format!("inject = {second}"));
        match text.parse::<Policy>() {
            Ok(_) => assert!(is_valid, "{first} {second}"),
            Err(error) => assert!(
                !is_valid && error.to_string().contains("different fields"),
                "{error}"
            ),
        }
    }
}

#[test]
fn jwt_placeholder_decodes_and_has_72_bytes() {
    let policy = parse_policy("[service.openai]\ntoken.env = 'T'\nplaceholder_format = 'jwt'");
    let service = &policy.services[0];
    let placeholder = service.generate_placeholder();
    assert_ne!(placeholder, service.generate_placeholder());
    assert_eq!(
        placeholder.as_str().parse::<Placeholder>().unwrap(),
        placeholder
    );
    assert!(service.could_generate(&placeholder));
    assert!(!service.could_generate(&Placeholder::random("sk-")));
    let parts = placeholder.as_str().split('.');
    let parts = Vec::from_iter(parts.map(|it| BASE64_URL_SAFE_NO_PAD.decode(it).unwrap()));
    assert_eq!(
        parts[..2],
        [&br#"{"alg":"HS256"}"#[..], br#"{"exp":4102444800}"#]
    );
    assert_eq!((parts.len(), placeholder.as_str().len()), (3, 72));
}
