//! Drives a stream through the scan, for request bodies, response bodies and WebSocket frames.

use std::error::Error;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use hyper::ext::ReasonPhrase;

use crate::base::refusal::{Reason, Refusal};
use crate::base::scheduler;
use crate::scan::{
    Framing, HoldBack, PatternSet, ScanError, ScanProgress, SecretMatcher, StreamScanner,
};

/// What one direction of traffic is searched for, and how a match is refused.
pub(super) trait ScanPolicy {
    fn patterns(&self) -> &PatternSet;
    fn hold_back(&self) -> HoldBack;
    /// `location` is a noun such as "body".
    fn refuse_match(location: &str) -> Refusal;
    fn refuse_undecodable(location: &str, cause: &dyn Error) -> Refusal;
}

/// Requests are searched for placeholders.
impl ScanPolicy for Arc<PatternSet> {
    fn patterns(&self) -> &PatternSet {
        self
    }

    /// A placeholder is not a secret, so its first bytes may be sent.
    fn hold_back(&self) -> HoldBack {
        HoldBack::DISABLED
    }

    fn refuse_match(location: &str) -> Refusal {
        Reason::PlaceholderMisuse.with_message(format!(
            "the request has a placeholder in its {location}, and a placeholder belongs only in \
             its service's authentication field. If it got there by accident, as in a chat \
             history, the operator can set `inert_placeholders` on the service"
        ))
    }

    fn refuse_undecodable(location: &str, cause: &dyn Error) -> Refusal {
        let message = format!("the request's {location} can't be read: {cause}");
        Reason::MalformedRequest.with_message(message)
    }
}

/// Responses are searched for the service's real tokens.
impl ScanPolicy for Arc<SecretMatcher> {
    fn patterns(&self) -> &PatternSet {
        SecretMatcher::patterns(self)
    }

    fn hold_back(&self) -> HoldBack {
        SecretMatcher::hold_back(self)
    }

    fn refuse_match(location: &str) -> Refusal {
        Reason::SecretReflected.with_message(format!(
            "the response was withheld, because the service echoed the credential in its {location}"
        ))
    }

    fn refuse_undecodable(location: &str, cause: &dyn Error) -> Refusal {
        let message = format!("the response's {location} can't be read: {cause}");
        Reason::UpstreamUnreachable.with_message(message)
    }
}

/// Fails if `matcher` finds a secret in the response's `head`.
pub(super) fn check_response_head(
    head: &http::response::Parts,
    matcher: Option<&SecretMatcher>,
) -> Result<(), Refusal> {
    let phrase = head.extensions.get::<ReasonPhrase>();
    if let Some(matcher) = matcher
        && (matcher.matches_headers(&head.headers)
            || phrase.is_some_and(|phrase| matcher.matches_bytes(phrase.as_bytes())))
    {
        return Err(Arc::<SecretMatcher>::refuse_match("headers"));
    }
    Ok(())
}

/// Push chunks into `scanner`, call [`Self::poll_scan`], then pop the chunks that are clean.
pub(super) struct ScanDriver<P> {
    pub policy: P,
    pub scanner: StreamScanner,
    /// Whether a stream that can't be decoded is scanned as it is, instead of refused.
    pub allows_undecodable: bool,
    location: &'static str,
}

impl<P: ScanPolicy> ScanDriver<P> {
    /// `location` names the stream in refusals.
    pub fn new(policy: P, framing: Framing, location: &'static str) -> Self {
        Self {
            scanner: StreamScanner::new(framing, policy.hold_back()),
            policy,
            allows_undecodable: false,
            location,
        }
    }

    /// Scans all that has been pushed, yielding to other tasks between slices of the work.
    pub fn poll_scan(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Refusal>> {
        loop {
            return Poll::Ready(match self.scanner.scan(self.policy.patterns()) {
                Ok(ScanProgress::Done) => Ok(()),
                Ok(ScanProgress::Paused) => {
                    ready!(scheduler::poll_slice(context));
                    continue;
                }
                Err(ScanError::Match) => Err(P::refuse_match(self.location)),
                Err(ScanError::Decode(_)) if self.allows_undecodable => {
                    self.allows_undecodable = false;
                    self.scanner.stop_decoding();
                    continue;
                }
                Err(ScanError::Decode(cause)) => Err(P::refuse_undecodable(self.location, &cause)),
            });
        }
    }
}
