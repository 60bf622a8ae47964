//! Finds a placeholder outside an authentication field, decoding each part as a server would.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Arc;

use http::header::{AUTHORIZATION, COOKIE};
use http::request::Parts;
use http::{HeaderMap, HeaderName};
use smallvec::SmallVec;

use super::handle::HandleKey;
use super::head::decode_basic;
use super::json_object::{self, JsonObject};
use super::permit::{Injection, InjectionTarget};
use crate::base::refusal::{Reason, Refusal};
use crate::policy::Placeholder;
use crate::scan::PatternSet;

/// How many bytes at the start of a body are searched for the JSON path of a placeholder.
pub(super) const MAX_LOCATED_BYTES: usize = 64 * 1024;

/// Searches requests for the placeholders of one sandbox.
pub struct PlaceholderScanner {
    /// By service name. Includes services that an update removed: the sandbox still has them.
    placeholders: BTreeMap<Arc<str>, Placeholder>,
    handle_key: Arc<HandleKey>,
    /// The placeholders in order, then the prefix of the handles.
    patterns: Arc<PatternSet>,
}

impl PlaceholderScanner {
    /// Returns a scanner for `placeholders`, which are keyed by service name, and for the handles
    /// of `handle_key`.
    pub fn new(placeholders: BTreeMap<Arc<str>, Placeholder>, handle_key: Arc<HandleKey>) -> Self {
        let patterns = placeholders.values().chain([handle_key.prefix()]);
        let patterns = PatternSet::new(patterns.map(Placeholder::as_str));
        Self {
            placeholders,
            handle_key,
            patterns: Arc::new(patterns),
        }
    }

    /// Returns the placeholders by service name.
    pub fn placeholders(&self) -> &BTreeMap<Arc<str>, Placeholder> {
        &self.placeholders
    }

    /// Returns the key of the sandbox's handles.
    pub fn handle_key(&self) -> &Arc<HandleKey> {
        &self.handle_key
    }

    /// Returns the patterns for scanning a body.
    pub fn patterns(&self) -> &Arc<PatternSet> {
        &self.patterns
    }

    /// Refuses a placeholder anywhere in `head`, except those that `injections` replace.
    pub(crate) fn check_head(&self, head: &Parts, injections: &[Injection]) -> Result<(), Refusal> {
        self.check_text(head.method.as_str().as_bytes(), "the method")?;
        let is_replaced = |target| injections.iter().any(|it| it.target == target);
        if !is_replaced(InjectionTarget::Path) {
            self.check_path(head)?;
        }
        if !is_replaced(InjectionTarget::Query) {
            self.check_text(head.uri.query().unwrap_or_default().as_bytes(), "the query")?;
        }
        let mut exempt_headers = SmallVec::new();
        for injection in injections {
            for part in [&injection.prefix, &injection.suffix] {
                self.check_text(part, format_args!("another part of {}", injection.label))?;
            }
            match &injection.target {
                InjectionTarget::Header(name) => exempt_headers.push(name),
                InjectionTarget::Basic => exempt_headers.push(&AUTHORIZATION),
                _ => {}
            }
        }
        if is_replaced(InjectionTarget::Cookie) {
            exempt_headers.extend(head.headers.get_all(COOKIE).iter().map(|_| &COOKIE));
        }
        self.check_fields(&head.headers, exempt_headers, "header")
    }

    /// Refuses a placeholder in the path of `head`.
    pub(crate) fn check_path(&self, head: &Parts) -> Result<(), Refusal> {
        self.check_text(head.uri.path().as_bytes(), "the path")
    }

    /// Refuses a placeholder in `trailers`.
    pub fn check_trailers(&self, trailers: &HeaderMap) -> Result<(), Refusal> {
        self.check_fields(trailers, SmallVec::new(), "trailer")
    }

    /// Refuses a placeholder in a parsed `body`. Call it after the injection point is marked and
    /// before any override is set, because an override could overwrite a placeholder.
    pub(crate) fn check_document(
        &self,
        body: &JsonObject<'_>,
        advice: &str,
    ) -> Result<(), Refusal> {
        match self.patterns.find(&body.serialize()) {
            Some(_) => Err(self.refuse_body(&body.serialize_with_null_marker(), advice)),
            None => Ok(()),
        }
    }

    /// Returns the refusal for a body that has a placeholder. `body_prefix` is as much of the
    /// body's start as is available, and `advice` ends the message.
    pub fn refuse_body(&self, body_prefix: &[u8], advice: &str) -> Refusal {
        let json_path = self.find_json_path(body_prefix);
        let location = json_path.map_or(String::new(), |path| format!(" at {path}"));
        Reason::PlaceholderMisuse.with_message(format!(
            "a credential's placeholder was found in the request body{location}{advice}"
        ))
    }

    /// Skips one value for each entry of `exempt_names`.
    fn check_fields(
        &self,
        fields: &HeaderMap,
        mut exempt_names: SmallVec<[&HeaderName; 2]>,
        field_kind: &str,
    ) -> Result<(), Refusal> {
        for (name, value) in fields {
            self.check_field_name(name, field_kind)?;
            if let Some(index) = exempt_names.iter().position(|exempt| *exempt == name) {
                exempt_names.swap_remove(index);
            } else if value.len() >= Placeholder::LENGTH {
                let location = format_args!("the {name} {field_kind}");
                self.check_text(value.as_bytes(), location)?;
                if let Some(decoded) = decode_basic(value.as_bytes()) {
                    self.check_text(&decoded, location)?;
                }
            }
        }
        Ok(())
    }

    /// hyper lowercases `name`, but forwards it in its original case.
    fn check_field_name(&self, name: &HeaderName, field_kind: &str) -> Result<(), Refusal> {
        if name.as_str().len() < Placeholder::LENGTH {
            return Ok(());
        }
        // Percent escapes can't be compared once the letter case is lost.
        if name.as_str().contains('%') {
            let message = format!("a {field_kind}'s name has escapes");
            return Err(Reason::MalformedRequest.with_message(message));
        }
        let mut placeholders = self.placeholders.values().chain([self.handle_key.prefix()]);
        match placeholders.position(|it| name.as_str().contains(&it.as_str().to_ascii_lowercase()))
        {
            Some(index) => Err(self.refuse_match(index, format_args!("a {field_kind}'s name"))),
            None => Ok(()),
        }
    }

    fn check_text(&self, text: &[u8], location: impl Display) -> Result<(), Refusal> {
        if text.len() < Placeholder::LENGTH {
            return Ok(());
        }
        match self.patterns.find(text) {
            Some(pattern_index) => Err(self.refuse_match(pattern_index, location)),
            None => Ok(()),
        }
    }

    fn refuse_match(&self, pattern_index: usize, location: impl Display) -> Refusal {
        let Some(service) = self.placeholders.keys().nth(pattern_index) else {
            return Reason::PlaceholderMisuse.with_message(format!(
                "a handle was found in {location}. It stands for a credential that a service \
                 issued, and may be sent only as the authentication of a request that it was \
                 issued for"
            ));
        };
        Reason::PlaceholderMisuse.with_message(format!(
            "the {service} placeholder was found in {location}. It stands for a credential, and \
             may be sent only as the authentication of a request that {service} takes it for"
        ))
    }

    /// Returns the JSON path of the first placeholder, by a binary search for its end.
    fn find_json_path(&self, body: &[u8]) -> Option<String> {
        let (mut clean_length, mut match_end) = (0, body.len().min(MAX_LOCATED_BYTES));
        self.patterns.find(&body[..match_end])?;
        while match_end - clean_length > 1 {
            let middle = clean_length.midpoint(match_end);
            match self.patterns.find(&body[..middle]) {
                Some(_) => match_end = middle,
                None => clean_length = middle,
            }
        }
        json_object::get_json_path_at_eof(&body[..match_end])
    }
}
