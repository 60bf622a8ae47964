//! Applies the `routes` table of a service or an allowed host.

use http::request::Parts;

use crate::authz::method_override;
use crate::base::origin::Origin;
use crate::base::refusal::{Reason, Refusal};
use crate::policy::{Routes, Verdict};

/// Refuses `head` unless `routes` allow it. `suggest_line` returns the policy line that would.
pub(super) fn check_route(
    routes: &Routes,
    origin: &Origin,
    head: &Parts,
    suggest_line: impl FnOnce() -> Option<String>,
) -> Result<(), Refusal> {
    let (method, path) = (&head.method, head.uri.path());
    if !routes.is_empty() {
        method_override::check_query(&head.uri)?;
    }
    match routes.evaluate(method, &origin.endpoint.host, path) {
        Verdict::Allowed(_) => Ok(()),
        Verdict::Denied(route) => {
            Err(Reason::RouteNotAllowed.with_message(format!("the policy denies \"{route}\"")))
        }
        Verdict::NoMatch => {
            let mut refusal = Reason::RouteNotAllowed
                .with_message(format!("no allow rule covers {method} {path}"));
            refusal.remedy = suggest_line().map(Into::into);
            Err(refusal)
        }
        Verdict::Ambiguous(cause) => Err(Refusal::ambiguous_path(cause)),
    }
}

/// Returns the line in the policy's `table` that allows `head`, which must have been authorized.
pub(super) fn describe_rule(table: &str, routes: &Routes, origin: &Origin, head: &Parts) -> String {
    match routes.evaluate(&head.method, &origin.endpoint.host, head.uri.path()) {
        Verdict::Allowed(Some(route)) => format!("{table} routes.allow = \"{route}\""),
        _ => format!("{table} hosts"),
    }
}
