//! Reports which service permits a connection URL, for `interceptor check`.

use crate::base::refusal::{Reason, Refusal};
use crate::policy::{Policy, PostgresTarget, PostgresUrl, ServiceKind};

/// Why a session is permitted.
pub struct SessionExplanation {
    pub service: String,
    pub target: PostgresTarget,
    /// Whether the policy lacks a key, so that the answer holds only if the token agrees.
    pub depends_on_token: bool,
}

/// Returns the service that `url` would use, or `None` if it is no PostgreSQL URL. No token is
/// read. A service whose keys all match is preferred.
pub fn explain_session(policy: &Policy, url: &str) -> Option<Result<SessionExplanation, Refusal>> {
    let url = match PostgresUrl::parse(url).transpose()? {
        Ok(url) => url,
        Err(error) => {
            return Some(Err(Reason::MalformedRequest.with_message(error.to_string())));
        }
    };
    let matches = policy.services.iter().filter_map(|service| {
        let ServiceKind::Postgres(settings) = &service.kind else {
            return None;
        };
        Some(SessionExplanation {
            service: service.name.to_string(),
            target: settings.complete_target(&url).ok()?,
            depends_on_token: settings.endpoint.is_none()
                || settings.user.is_none()
                || settings.database.is_none(),
        })
    });
    Some(matches.min_by_key(|it| it.depends_on_token).ok_or_else(|| {
        Reason::RouteNotAllowed
            .with_message("no PostgreSQL service has this URL's host, port, user and database")
    }))
}
