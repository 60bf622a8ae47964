//! The commands of a push, and the other writes on a host with `git_push`.

use proptest::prelude::*;
use proptest::sample::select;

use super::properties::create_seeded_config;
use super::*;
use Reason::*;

const PUSH: &str = "POST /acme/app.git/git-receive-pack";

fn create_git_authorizer(extra_toml: &str) -> Authorizer {
    let table = "[service.github]\ngit_push = ['refs/heads/agent/*', 'refs/tags/v*-rc']";
    create_authorizer(table, extra_toml)
}

/// Returns a push's body with a packet for each of `lines`. `O` and `N` stand for object ids, and
/// `Z` for the zero id.
fn format_body(lines: &[&str]) -> String {
    let packets = lines.iter().map(|line| {
        let line = [("O ", "a"), ("N ", "b"), ("Z ", "0")]
            .iter()
            .fold(line.to_string(), |line, (from, digit)| {
                line.replace(from, &format!("{} ", digit.repeat(40)))
            });
        format!("{:04x}{line}", line.len() + 4)
    });
    String::from_iter(packets) + "0000PACK"
}

#[test]
fn push_is_allowed_only_for_listed_refs() {
    let authorizer = create_git_authorizer("");
    let (allowed, shallow) = (
        "O N refs/heads/agent/a\0 report-status",
        format!("shallow {}", "c".repeat(40)),
    );
    for (body, expected) in [
        ("0000".to_owned(), None),
        (
            format_body(&[&shallow, allowed, "Z N refs/heads/agent/b/c\n"]),
            None,
        ),
        (format_body(&["Z N refs/tags/v1-rc"]), None),
        (format_body(&["Z N refs/tags/v1"]), Some(RouteNotAllowed)),
        (
            format_body(&[allowed, "O N refs/heads/main"]),
            Some(RouteNotAllowed),
        ),
        (
            format_body(&["O N refs/heads/Agent/a"]),
            Some(RouteNotAllowed),
        ),
        (
            format_body(&["O N refs/heads/agent/../main"]),
            Some(RouteNotAllowed),
        ),
        (
            format_body(&["O N refs/heads/agent/a refs/heads/main"]),
            Some(RouteNotAllowed),
        ),
        (
            format_body(&["O Z refs/heads/agent/a"]),
            Some(RouteNotAllowed),
        ),
        (
            format_body(&[allowed, "O N refs/heads/agent/b\0push-options"]),
            Some(RouteNotAllowed),
        ),
        (
            format_body(&[allowed, "push-cert\0", "O N refs/heads/main\n"]),
            Some(RouteNotAllowed),
        ),
        (
            format_body(&["O N refs/heads/agent/a\nO N refs/heads/main"]),
            Some(MalformedRequest),
        ),
        (
            format!("0000{}", format_body(&["O N refs/heads/main"])),
            Some(MalformedRequest),
        ),
        (
            format!("0001{}", format_body(&[allowed])),
            Some(MalformedRequest),
        ),
        (
            format!("+{}", &format_body(&[allowed])[1..]),
            Some(MalformedRequest),
        ),
        (
            format_body(&[allowed]).replace("0000PACK", ""),
            Some(MalformedRequest),
        ),
    ] {
        for headers in [&[][..], &["Content-Encoding: gzip"]] {
            let request = Message::new(PUSH, "github.com", headers, &body);
            for chunk_size in [1, usize::MAX] {
                let result =
                    request.forward_in_chunks(&authorizer, &request.get_origin(), chunk_size);
                assert_eq!(result.err().map(|it| it.reason), expected, "{body:?}");
            }
        }
    }
}

#[test]
fn push_commands_over_limit_are_refused() {
    let authorizer = create_git_authorizer("[limits]\nparsed_body_bytes = 4096");
    let get_reason = |command_count, pack: &str| {
        let body = format_body(&vec!["O N refs/heads/agent/a"; command_count]) + pack;
        Message::new(PUSH, "github.com", &[], &body).get_refusal_reason(&authorizer)
    };
    assert_eq!(get_reason(30, &"x".repeat(100_000)), None);
    assert_eq!(get_reason(50, ""), Some(RequestTooLarge));
}

#[test]
fn modified_push_never_passes_with_unlisted_ref() {
    let authorizer = create_git_authorizer("");
    let body = format_body(&[
        "O N refs/heads/agent/a\0 report-status side-band",
        "O N refs/heads/main",
    ]);
    let edits = prop::collection::vec((0..body.len(), select(&b"0014af \n\0/"[..])), 0..4);
    proptest!(create_seeded_config(), |(edits in edits, chunk_size in 1..200_usize)| {
        let mut request = Message::new(PUSH, "github.com", &[], &body);
        edits.iter().for_each(|(index, byte)| request.body[*index] = *byte);
        let result = request.forward_in_chunks(&authorizer, &request.get_origin(), chunk_size);
        prop_assert!(result.is_err(), "{}", request.body.escape_ascii());
    });
}

#[test]
fn api_write_is_refused_unless_built_in_or_listed_exactly() {
    let routes = "routes.allow = ['* /**', 'POST /repos/acme/app/**', 'POST /repos/*/*/check-runs', \
                  'POST /acme/app.git/git-*-pack']";
    let (authorizer, control) = (
        create_git_authorizer(routes),
        create_authorizer("[service.github]", routes),
    );
    let api = "api.github.com";
    for (host, line, header, is_allowed) in [
        (api, "GET /repos/acme/app/git/refs", "A: b", true),
        (api, "POST /repos/acme/app/pulls", "A: b", true),
        (api, "POST /repos/acme/app/issues/1/comments", "A: b", true),
        (api, "POST /repos/acme/app/check-runs", "A: b", true),
        ("github.com", "POST /acme/app/git-upload-pack", "A: b", true),
        (
            "github.com",
            "POST /acme/app.git/info/lfs/objects/batch",
            "A: b",
            true,
        ),
        (api, "POST /graphql", "A: b", false),
        (api, "GET /graphql", "Upgrade: websocket", false),
        (api, "POST /repos/acme/app/merges", "A: b", false),
        (api, "PUT /repos/acme/app/pulls/1/merge", "A: b", false),
        (
            api,
            "PATCH /repos/acme/app/git/refs/heads/main",
            "A: b",
            false,
        ),
        (
            api,
            "PATCH /repos/acme/app/git/refs/heads/repos/a/b/pulls/1",
            "A: b",
            false,
        ),
        (
            api,
            "DELETE /repos/acme/app/git/refs/heads/agent/a",
            "A: b",
            false,
        ),
        (api, "POST /repos/acme/app/a/git-upload-pack", "A: b", false),
        (
            "github.com",
            "POST /api/v4/projects/1/repository/files/git-upload-pack",
            "A: b",
            false,
        ),
        (
            "github.com",
            "POST /acme/app.git/git-receive-pack?a",
            "A: b",
            false,
        ),
        (
            "github.com",
            "POST /acme/app.git/GIT-RECEIVE-PACK",
            "A: b",
            false,
        ),
        (
            "github.com",
            "PUT /acme/app.git/refs/heads/main",
            "A: b",
            false,
        ),
    ] {
        let request = Message::new(line, host, &[header], "");
        assert_eq!(request.get_refusal_reason(&control), None, "{line}");
        let expected = (!is_allowed).then_some(RouteNotAllowed);
        assert_eq!(request.get_refusal_reason(&authorizer), expected, "{line}");
    }
}

#[test]
fn suggested_line_never_exempts_write_from_git_push() {
    let authorizer = create_git_authorizer("routes.allow = ['GET /user']");
    for (line, has_remedy) in [
        ("POST /repos/acme/app/pulls", true),
        ("PUT /repos/acme/app/pulls/1/merge", false),
        ("POST /graphql", false),
    ] {
        let result = Message::new(line, "api.github.com", &[], "").forward(&authorizer);
        assert_eq!(result.unwrap_err().remedy.is_some(), has_remedy, "{line}");
    }
}
