//! Collects what the authentication fields of one request hold.

use std::fmt::Display;
use std::ops::Range;

use bytes::Bytes;
use http::request::Parts;
use smallvec::SmallVec;

use crate::authz::{Injection, InjectionTarget};
use crate::base::origin::Origin;
use crate::base::parameter::{Pair, may_be_named, split_pairs};
use crate::base::refusal::Refusal;
use crate::policy::AuthField;
use crate::service::http_api::{FieldSecret, HttpApi, format_label, is_echo_method};
use crate::service::seal::HandleUse;

/// A field whose value stands for a secret.
pub(super) struct FieldMatch<'a> {
    pub api: &'a HttpApi,
    pub field: &'a AuthField,
    pub secret: FieldSecret,
    /// The byte range of the value in the text that contains the field.
    pub range: Range<usize>,
}

pub(super) type FieldMatches<'a> = SmallVec<[FieldMatch<'a>; 2]>;

/// The fields that get a secret, and the first that must be refused.
pub(super) struct Findings<'r> {
    origin: &'r Origin,
    head: &'r Parts,
    /// Whether the host accepts only handles.
    is_handle_host: bool,
    pub injections: SmallVec<[Injection; 1]>,
    /// Deferred, because a misplaced placeholder is the more exact cause.
    refusal: Option<Refusal>,
    /// The refusal of a handle that has ended. It precedes that of a misplaced placeholder.
    ended_handle: Option<Refusal>,
    is_echoed: bool,
}

impl<'r> Findings<'r> {
    pub fn new(origin: &'r Origin, head: &'r Parts, is_handle_host: bool) -> Self {
        Self {
            origin,
            head,
            is_handle_host,
            injections: SmallVec::new(),
            refusal: None,
            ended_handle: None,
            is_echoed: is_echo_method(&head.method),
        }
    }

    /// Fails if a field has a handle that has ended.
    pub fn check_handles(&mut self) -> Result<(), Refusal> {
        self.ended_handle.take().map_or(Ok(()), Err)
    }

    /// Returns the injections, unless a field was refused.
    pub fn into_injections(self) -> Result<SmallVec<[Injection; 1]>, Refusal> {
        self.refusal.map_or(Ok(self.injections), Err)
    }

    /// Returns a match if `value`, which is at `range`, stands for a secret of `api`.
    pub fn match_value<'a>(
        &mut self,
        (api, field): (&'a HttpApi, &'a AuthField),
        value: &[u8],
        range: Range<usize>,
    ) -> Option<FieldMatch<'a>> {
        let is_listed = (api.settings.inject.iter()).any(|listed| std::ptr::eq(listed, field));
        let secret = if value == api.context.placeholder.as_str().as_bytes() {
            (is_listed && !self.is_handle_host).then_some(FieldSecret::Token)
        } else {
            let handle_use = HandleUse {
                api,
                origin: self.origin,
                head: self.head,
                field,
                is_listed,
            };
            let issued = handle_use.resolve(value).unwrap_or_else(|refusal| {
                self.ended_handle = Some(refusal);
                None
            });
            issued.map(FieldSecret::Issued)
        };
        let secret = secret.filter(|_| !self.is_echoed)?;
        Some(FieldMatch {
            api,
            field,
            secret,
            range,
        })
    }

    /// Returns a match if `text`, a query or a form, has a secret's value under `name`.
    pub fn match_parameter<'a>(
        &mut self,
        owner: (&'a HttpApi, &'a AuthField),
        text: &[u8],
        name: &str,
    ) -> Option<FieldMatch<'a>> {
        let pair = split_pairs(text).find(|pair| pair.is_exactly(name))?;
        self.match_value(owner, &pair.decode_value(), pair.value.clone())
    }

    /// Returns whether a field in `target` gets a secret.
    pub fn has_target(&self, target: &InjectionTarget) -> bool {
        self.injections.iter().any(|it| it.target == *target)
    }

    /// Adds the injection of `found` between the two `parts`.
    pub fn add_injection(
        &mut self,
        found: &FieldMatch<'_>,
        target: InjectionTarget,
        parts: (Bytes, Bytes),
    ) {
        let injection =
            (found.api.context).create_injection(target, format_label(found.field), parts);
        self.injections.push(match &found.secret {
            FieldSecret::Token => injection,
            FieldSecret::Issued(issued) => injection.with_issued(issued.clone()),
        });
    }

    /// Adds the injections that rebuild `text`, with a secret at each of `matches`.
    pub fn add_injections(
        &mut self,
        target: &InjectionTarget,
        text: &[u8],
        mut matches: FieldMatches<'_>,
    ) {
        if matches.is_empty() {
            return;
        }
        matches.sort_by_key(|found| found.range.start);
        matches.dedup_by(|later, earlier| later.range.start < earlier.range.end);
        let text = Bytes::copy_from_slice(text);
        let mut start = 0;
        for (index, found) in matches.iter().enumerate() {
            let suffix = match index + 1 == matches.len() {
                true => text.slice(found.range.end..),
                false => Bytes::new(),
            };
            let prefix = text.slice(start..found.range.start);
            self.add_injection(found, target.clone(), (prefix, suffix));
            start = found.range.end;
        }
    }

    /// Records that `location`, a field of `api`, has a value that stands for none of its secrets.
    pub fn refuse_foreign(&mut self, api: &HttpApi, location: impl Display) {
        self.refuse_with(|| Refusal::foreign_credential(location, &api.context.name));
    }

    /// Records the refusal that `create_refusal` returns, unless there is an earlier one.
    pub fn refuse_with(&mut self, create_refusal: impl FnOnce() -> Refusal) {
        self.refusal.get_or_insert_with(create_refusal);
    }
}

/// Returns whether `text`, a query or a form, has a value for `name` that isn't one of `matches`.
/// An empty value counts only beside a match, which a server could prefer it to.
pub(super) fn has_foreign_parameter(text: &[u8], name: &str, matches: &[FieldMatch<'_>]) -> bool {
    let is_matched = |pair: &Pair<'_>| matches.iter().any(|found| found.range == pair.value);
    let (mut has_match, mut has_empty_value) = (false, false);
    for pair in split_pairs(text).filter(|pair| may_be_named(pair.raw_name(), name)) {
        match (is_matched(&pair), pair.value.is_empty()) {
            (true, _) => has_match = true,
            (false, true) => has_empty_value = true,
            (false, false) => return true,
        }
    }
    has_match && has_empty_value
}
