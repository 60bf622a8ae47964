//! Limits the writes on a host with `git_push`. A forge's REST and GraphQL APIs can move refs too,
//! so a write must be known not to.

use std::sync::LazyLock;

use http::Method;
use http::header::UPGRADE;
use http::request::Parts;

use super::ApiHost;
use crate::authz::{Permit, PushRule, method_override};
use crate::base::refusal::{Reason, Refusal};
use crate::policy::{Routes, Verdict};
use crate::service::http_api::HttpApi;

/// An API route can end in a name that its caller chooses, such as a file's.
const NON_REPOSITORY_ROUTES: [&str; 3] = ["* /api/**", "* api.github.com/**", "* /**/-/**"];

static PUSH_ROUTES: LazyLock<Routes> =
    LazyLock::new(|| Routes::from_built_in(["POST /**/git-receive-pack"], NON_REPOSITORY_ROUTES));

/// Fetches and Git LFS.
static TRANSFER_ROUTES: LazyLock<Routes> = LazyLock::new(|| {
    let routes = [
        "POST /**/git-upload-pack",
        "POST /**/info/lfs/objects/batch",
        "POST /**/info/lfs/locks/verify",
        "PUT /**/gitlab-lfs/objects/*/*",
    ];
    Routes::from_built_in(routes, NON_REPOSITORY_ROUTES)
});

/// GitHub's issues, pull requests and comments. A review is absent, because an approval can start
/// a merge. GitLab is absent, because any of its texts can have the quick action `/merge`.
static GITHUB_WRITE_ROUTES: LazyLock<Routes> = LazyLock::new(|| {
    let routes = [
        ("POST", "issues"),
        ("PATCH", "issues/*"),
        ("POST", "issues/*/assignees"),
        ("POST", "issues/*/comments"),
        ("POST", "issues/*/labels"),
        ("PATCH", "issues/comments/*"),
        ("POST", "pulls"),
        ("PATCH", "pulls/*"),
        ("POST", "pulls/*/comments"),
        ("POST", "pulls/*/comments/*/replies"),
        ("POST", "pulls/*/requested_reviewers"),
    ];
    let routes = routes.iter().flat_map(|(method, path)| {
        ["api.github.com", "/api/v3"].map(|root| format!("{method} {root}/repos/*/*/{path}"))
    });
    Routes::from_built_in(routes, [])
});

impl ApiHost<'_> {
    /// Applies the `git_push` of every service of the host to `head`. For a push, it adds the
    /// rules for the body to `permit`.
    pub(super) fn apply_git_rules(&self, head: &Parts, permit: &mut Permit) -> Result<(), Refusal> {
        // Such a host stores objects, as for Git LFS. It never gets the service's token.
        if self.is_handle_host {
            return Ok(());
        }
        for api in &self.services {
            let Some(git_push) = &api.settings.git_push else {
                continue;
            };
            permit.depends_on_method = true;
            method_override::check_query(&head.uri)?;
            if self.is_git_route(&PUSH_ROUTES, head) {
                permit.push_rules.push(PushRule {
                    service_name: api.context.name.clone(),
                    patterns: git_push.patterns.clone(),
                });
            } else if self.could_move_ref(head) && !self.is_listed(&git_push.listed_writes, head) {
                return Err(refuse_write(api, head));
            }
        }
        Ok(())
    }

    /// Returns whether `head` could move a ref in another way than by a push, which is inspected.
    pub(super) fn could_move_ref(&self, head: &Parts) -> bool {
        !(is_read(head)
            || self.is_git_route(&PUSH_ROUTES, head)
            || self.is_git_route(&TRANSFER_ROUTES, head)
            || self.is_listed(&GITHUB_WRITE_ROUTES, head))
    }

    fn is_git_route(&self, routes: &Routes, head: &Parts) -> bool {
        // GitLab reads an API's arguments from the query.
        head.uri.query().is_none() && self.is_listed(routes, head)
    }

    fn is_listed(&self, routes: &Routes, head: &Parts) -> bool {
        let verdict = routes.evaluate(&head.method, &self.origin.endpoint.host, head.uri.path());
        matches!(verdict, Verdict::Allowed(_))
    }
}

/// A WebSocket starts with `GET`, and can then carry GraphQL mutations.
fn is_read(head: &Parts) -> bool {
    [Method::GET, Method::HEAD, Method::OPTIONS].contains(&head.method)
        && !head.headers.contains_key(UPGRADE)
}

/// It suggests no policy line, because that could allow a merge.
fn refuse_write(api: &HttpApi, head: &Parts) -> Refusal {
    Reason::RouteNotAllowed.with_message(format!(
        "[service.{}] has git_push, and {} {} could move a ref. To allow it, list it in \
         routes.allow with its method and no `**`",
        api.context.name,
        head.method,
        head.uri.path()
    ))
}
