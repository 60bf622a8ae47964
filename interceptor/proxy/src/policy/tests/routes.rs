use proptest::prelude::*;

use super::*;

fn build_routes(keys: &str) -> Routes {
    let service = "hosts = ['a.test', 'b.test']\ninject = 'bearer'\ntoken.env = 'T'";
    let policy = parse_policy(&format!("[service.a]\n{service}\nroutes = {{ {keys} }}"));
    get_http_settings(&policy.services[0]).routes.clone()
}

#[test]
fn allowlist_matches_whole_segments_with_exact_case() {
    assert_verdicts(
        &build_routes("allow = ['GET /repos/acme/*/issues/**', 'post|PUT /m/*:run', '/open']"),
        "allowed   GET /repos/acme/app/issues
         allowed   HEAD /repos/acme/app/issues/1/comments
         allowed   GET /repos//%61cme/app/issues/
         allowed   POST /m/small:run
         allowed   DELETE /open
         unlisted  POST /repos/acme/app/issues
         unlisted  get /repos/acme/app/issues
         unlisted  GET /repos/ACME/app/issues
         unlisted  GET /repos/acme-evil/app/issues
         unlisted  GET /repos/acme/a/b/issues
         unlisted  GET /repos/%2561cme/app/issues
         unlisted  POST /m/small:delete
         unlisted  GET /open/more
         unlisted  GET /open.
         ambiguous GET /repos/acme/app/issues/../../../other
         ambiguous GET /repos/acme/app/issues/%2e%2e
         ambiguous GET //repos/acme/app/issues",
    );
}

#[test]
fn deny_rule_matches_every_path_encoding() {
    assert_verdicts(
        &build_routes("allow = '/**', deny = ['POST /user/keys', 'GET /**/secrets/*/value']"),
        "denied    POST /user/keys
         denied    post /USER/Keys/
         denied    POST //user///keys
         denied    POST /user/%6b%65ys
         denied    POST /user/%256beys
         denied    POST /user%2Fkeys
         denied    POST /user/keys.%20
         denied    POST /user/keys%3Fx
         denied    POST /user/%E2%84%AAey%C5%BF
         denied    HEAD /a/secrets/secrets/x/value
         denied    GET /a/secrets/x%2Fy/value
         allowed   GET /user/keys
         allowed   POST /user/keystone
         ambiguous POST /x/../user/keys
         ambiguous POST /user/keys;x
         ambiguous POST /user\\keys
         ambiguous POST /user/keys%00
         ambiguous POST //x/user/keys",
    );
}

#[test]
fn ambiguous_path_is_rejected_only_if_rule_depends_on_path() {
    assert_verdicts(&Routes::default(), "allowed GET /a/../b;c");
    assert_verdicts(
        &build_routes(
            "allow = ['GET /**', 'DELETE /**'], deny = ['DELETE /**', 'GET b.test/private']",
        ),
        "allowed   GET /@scope%2fname
         allowed   GET /a/../private
         allowed   GET b.test/@scope%2fname
         denied    GET b.test/private
         denied    DELETE /a/../b
         unlisted  POST /a/../b
         ambiguous GET b.test/a/../private",
    );
}

#[test]
fn encoded_slash_requires_both_decodings_allowed() {
    assert_verdicts(
        &build_routes("allow = ['/projects/acme%2Fapp/**', '/files/*/raw']"),
        "allowed   GET /projects/acme%2fapp/issues
         allowed   GET /projects/acme%2Fapp/branches/feature%2Fx
         unlisted  GET /projects/acme/app/issues
         unlisted  GET /projects/acme%2Fother
         ambiguous GET /projects/acme%2Fapp%2Fnested
         ambiguous GET /files/a%2Fb/raw
         ambiguous GET /files%2Fa%2Fraw",
    );
}

#[test]
fn injection_route_requires_unambiguous_path() {
    let route: Route = "POST /v1/login".parse().unwrap();
    let matches = |path| route.matches(&::http::Method::POST, &"a.test".parse().unwrap(), path);
    assert!(matches("/v1/login"));
    for path in ["/v1//login", "/v1/Login", "/v1%2Flogin", "/v1/x/../login"] {
        assert!(!matches(path), "{path}");
    }
}

#[test]
fn index_matches_each_of_1000_routes() {
    let list: Vec<_> = (0..1000).map(|n| format!("GET /r/*/n{n}/**")).collect();
    let routes = build_routes(&format!("allow = {list:?}"));
    for n in 0..1000 {
        assert_eq!(
            evaluate_request(&routes, &format!("GET /r/x/n{n}/y")),
            "allowed"
        );
    }
    assert_eq!(evaluate_request(&routes, "GET /r/x/n1000"), "unlisted");
}

/// The reference implementation of matching: recursive, without an index.
fn matches_reference(pattern: &[&str], path: &[&str]) -> bool {
    match (pattern, path) {
        ([], _) => path.is_empty(),
        (["**", rest @ ..], _) => {
            (0..=path.len()).any(|skip| matches_reference(rest, &path[skip..]))
        }
        (_, []) => false,
        ([expected, rest @ ..], [actual, path_rest @ ..]) => {
            let is_match =
                expected
                    .split_once('*')
                    .map_or(expected == actual, |(prefix, suffix)| {
                        let rest = actual.strip_prefix(prefix);
                        rest.is_some_and(|rest| rest.ends_with(suffix))
                    });
            is_match && matches_reference(rest, path_rest)
        }
    }
}

fn segments_strategy(choices: &'static [&'static str]) -> impl Strategy<Value = Vec<&'static str>> {
    prop::collection::vec(prop::sample::select(choices), 0..5)
}

proptest! {
    #![proptest_config(create_seeded_config())]

    #[test]
    fn matching_equals_reference_implementation(
        patterns in prop::collection::vec(segments_strategy(&["a", "ab", "*", "**", "a*", "a*a"]), 1..4),
        path in segments_strategy(&["a", "ab", "aa", "é"]),
    ) {
        let list: Vec<_> = patterns.iter().map(|pattern| format!("/{}", pattern.join("/"))).collect();
        let request = format!("GET /{}", path.join("/"));
        let expected = patterns.iter().any(|pattern| matches_reference(pattern, &path));
        let allowed = evaluate_request(&build_routes(&format!("allow = {list:?}")), &request) == "allowed";
        let denied = evaluate_request(&build_routes(&format!("deny = {list:?}")), &request) == "denied";
        prop_assert_eq!((allowed, denied), (expected, expected));
    }

    #[test]
    fn deny_rule_matches_random_encodings(encodings in prop::collection::vec(0..5, 16)) {
        let letters = "repos/a/keys/new".chars().zip(encodings);
        let path: String = letters
            .map(|(letter, encoding)| match encoding {
                0 => letter.to_ascii_uppercase().to_string(),
                1 => format!("%{:02x}", letter as u8),
                2 => format!("%25{:02X}", letter.to_ascii_uppercase() as u8),
                3 if letter == '/' => "//".to_owned(),
                _ => letter.to_string(),
            })
            .collect();
        let routes = build_routes("deny = 'POST /repos/*/keys/new'");
        prop_assert_eq!(evaluate_request(&routes, &format!("POST /{path}")), "denied");
    }
}

#[test]
fn long_path_takes_one_pass_under_github_preset() {
    use crate::policy::route::COMPARISON_COUNT;

    const SEGMENT_COUNT: usize = 30_000;
    let policy = parse_policy("[service.github]\ntoken.env = 'T'");
    let routes = &get_http_settings(&policy.services[0]).routes;
    let request = format!("POST api.github.com{}", "/a".repeat(SEGMENT_COUNT));
    COMPARISON_COUNT.set(0);
    assert_eq!(evaluate_request(routes, &request), "allowed");
    assert!(COMPARISON_COUNT.get() < SEGMENT_COUNT + 100);
    for end in ["/KEYS", "/applications/1/token/a"] {
        assert_eq!(
            evaluate_request(routes, &format!("{request}{end}")),
            "denied"
        );
    }
}
