//! Replaces the credential in one value of a response with a handle.

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use percent_encoding::percent_decode_str;
use zeroize::Zeroizing;

use super::audience::Audience;
use super::plan::Target;
use super::sent_text::{EchoDetector, SentText};
use crate::authz::head::decode_basic;
use crate::authz::{HandleKind, IssuedSecret};
use crate::base::parameter::{Pair, split_pairs};

/// A value with one of these schemes is a whole `Authorization` header. The scheme is kept.
const SCHEMES: [&str; 3] = ["Bearer", "RemoteAuth", "Token"];
/// How many bytes of the request are searched for one response's values. Past that, it is unread.
const MAX_SEARCHED_BYTES: usize = 256 * 1024 * 1024;

/// Issues the handles of one response.
pub(super) struct Sealer {
    sent: SentText,
    /// Built for the first value, because many responses have none.
    detector: Option<EchoDetector>,
    searched_bytes: usize,
    /// The last secret, its audience and its handle. A list often repeats one credential.
    last_handle: Option<(Zeroizing<String>, String, String)>,
}

/// Where a value is, and the list that its secret is added to.
pub(super) struct Destination<'a> {
    pub target: &'a Target,
    /// The cookie that the value is for, if any.
    pub cookie_name: &'a str,
    pub secrets: &'a mut Vec<IssuedSecret>,
}

impl Sealer {
    pub fn new(sent: SentText) -> Self {
        Self {
            sent,
            detector: None,
            searched_bytes: 0,
            last_handle: None,
        }
    }

    /// Returns the memory that the copies of the request use.
    pub fn retained_bytes(&self) -> usize {
        self.sent.retained_bytes()
    }

    /// Returns the handle for `secret`, or `None` if it is empty or the sandbox sent it.
    pub fn seal_secret(&mut self, secret: &str, to: &mut Destination<'_>) -> Option<String> {
        if secret.is_empty() {
            return None;
        }
        let target = to.target;
        let audience =
            (target.audience.clone()).unwrap_or_else(|| Audience::Cookie(to.cookie_name).encode());
        if let Some((last_secret, last_audience, handle)) = &self.last_handle
            && (last_secret.as_str(), last_audience) == (secret, &audience)
        {
            return Some(handle.clone());
        }
        let detector = (self.detector).get_or_insert_with(|| EchoDetector::new(&self.sent));
        self.searched_bytes = self.searched_bytes.saturating_add(self.sent.byte_count());
        let is_searched = self.searched_bytes <= MAX_SEARCHED_BYTES;
        if is_searched && detector.contains(secret) {
            return None;
        }
        let checked_audience = match is_searched && detector.is_complete {
            true => audience.clone(),
            false if target.is_unchecked_cookie => {
                Audience::UncheckedCookie(to.cookie_name).encode()
            }
            false => Audience::UnreadRequest.encode(),
        };
        let handle =
            (target.issuer).issue(HandleKind::Sealed, &checked_audience, secret, to.secrets);
        self.last_handle = Some((secret.to_owned().into(), audience, handle.clone()));
        Some(handle)
    }

    /// Like [`Self::seal_secret`], for a `value` that may be a whole `Authorization` header.
    pub fn seal_value(&mut self, value: &str, to: &mut Destination<'_>) -> Option<String> {
        let pair = decode_basic(value.as_bytes()).and_then(|it| String::from_utf8(it).ok());
        if let Some(pair) = pair.map(Zeroizing::new)
            && let Some((user, password)) = pair.split_once(':')
        {
            let sealed = match password {
                "" | "x" | "X" | "x-oauth-basic" => {
                    format!("{}:{password}", self.seal_secret(user, to)?)
                }
                _ => format!("{user}:{}", self.seal_secret(password, to)?),
            };
            return Some(format!("Basic {}", STANDARD.encode(sealed)));
        }
        match value.split_once(' ') {
            Some((scheme, secret)) if SCHEMES.iter().any(|it| it.eq_ignore_ascii_case(scheme)) => {
                Some(format!("{scheme} {}", self.seal_secret(secret.trim(), to)?))
            }
            _ => self.seal_secret(value, to),
        }
    }

    /// Returns the URL-encoded `text` with a handle in each parameter that `find_target` selects.
    pub fn seal_parameters<'t>(
        &mut self,
        text: &str,
        find_target: impl Fn(&str) -> Option<&'t Target>,
        secrets: &mut Vec<IssuedSecret>,
    ) -> String {
        let (mut output, mut copied_length) = (String::new(), 0);
        for Pair { name, value, .. } in split_pairs(text.as_bytes()) {
            let Some(target) = find_target(&percent_decode_str(&text[name]).decode_utf8_lossy())
            else {
                continue;
            };
            // A `;` is a separator to few clients, so the rest would be part of the secret.
            let end = (text[value.start..].find('&')).map_or(text.len(), |it| value.start + it);
            if value.start < copied_length {
                continue;
            }
            let secret = percent_decode_str(&text[value.start..end]).decode_utf8_lossy();
            let mut destination = Destination {
                target,
                cookie_name: "",
                secrets,
            };
            if let Some(handle) = self.seal_secret(&secret, &mut destination) {
                output += &text[copied_length..value.start];
                output += &handle;
                copied_length = end;
            }
        }
        output + &text[copied_length..]
    }
}
