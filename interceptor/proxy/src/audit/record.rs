//! A line of the audit log, as it is written and read back.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::io::{self, Write};
use std::time::SystemTime;

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};

use super::event::{Decision, Event, EventKind, LifecycleEvent, SandboxIdentity};
use crate::base::refusal::Reason;

const MAX_NAME_BYTES: usize = 272;
const MAX_TEXT_BYTES: usize = 1024;

/// The `kind` field of a line.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RecordKind {
    Lifecycle,
    #[serde(untagged)]
    Traffic(EventKind),
}

/// The fields of one line. Text from a sandbox is escaped and truncated.
#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct Record<'a> {
    #[serde(deserialize_with = "deserialize_rfc3339")]
    pub time: SystemTime,
    pub sandbox: Cow<'a, str>,
    pub subject: Option<Cow<'a, str>>,
    #[serde(default)]
    pub labels: Cow<'a, BTreeMap<String, String>>,
    pub kind: RecordKind,
    pub event: Option<LifecycleEvent>,
    pub service: Option<Cow<'a, str>>,
    /// Empty unless the request carried the credentials of several services.
    #[serde(default)]
    pub services: Cow<'a, [String]>,
    pub host: Cow<'a, str>,
    pub method: Cow<'a, str>,
    pub path: Cow<'a, str>,
    pub decision: Option<Decision>,
    pub reason: Option<Reason>,
    pub message: Option<Cow<'a, str>>,
    pub remedy: Option<Cow<'a, str>>,
    pub injected_at: Option<Cow<'a, str>>,
    pub status: Option<u16>,
    pub duration_ms: f64,
    pub request_bytes: u64,
    pub response_bytes: u64,
    /// The number of events that an aggregated line represents.
    pub count: Option<u64>,
    /// Whether the line was created when the operation began, so that its outcome is unknown.
    #[serde(default)]
    pub incomplete: bool,
}

impl<'a> Record<'a> {
    pub(super) fn new(identity: &'a SandboxIdentity, event: &Event<'a>) -> Self {
        let escape_name = |text| escape_for_terminal(text, MAX_NAME_BYTES);
        let escape_text = |text| escape_for_terminal(text, MAX_TEXT_BYTES);
        // Omit the query, which often contains a signature.
        let path = event
            .path
            .split_once('?')
            .map_or(event.path, |(path, _)| path);
        Self {
            time: SystemTime::now(),
            sandbox: Cow::Borrowed(&identity.id),
            subject: identity.subject.as_deref().map(Cow::Borrowed),
            labels: Cow::Borrowed(&identity.labels),
            kind: RecordKind::Traffic(event.kind),
            event: None,
            service: event.service.map(escape_name),
            services: Cow::Borrowed(event.services),
            host: escape_name(event.host),
            method: escape_name(event.method),
            path: escape_text(path),
            decision: Some(event.decision),
            reason: event.refusal.map(|refusal| refusal.reason),
            message: event.refusal.map(|refusal| escape_text(&refusal.message)),
            remedy: event
                .refusal
                .and_then(|refusal| refusal.remedy.as_deref())
                .map(escape_text),
            injected_at: event.injected_at.map(escape_name),
            status: event.status,
            duration_ms: event.duration.as_micros() as f64 / 1000.0,
            request_bytes: event.request_bytes,
            response_bytes: event.response_bytes,
            count: None,
            incomplete: false,
        }
    }

    /// Returns the line for `event`. It has no decision and a `count` of 0, so that readers that
    /// count traffic by either field are unaffected.
    pub(super) fn from_lifecycle(
        identity: &'a SandboxIdentity,
        event: LifecycleEvent,
        service: Option<&'a str>,
    ) -> Self {
        let fields = Event {
            service,
            ..Event::default()
        };
        Self {
            kind: RecordKind::Lifecycle,
            event: Some(event),
            decision: None,
            count: Some(0),
            ..Self::new(identity, &fields)
        }
    }

    /// Appends the record to `line` as JSON. A derived `Serialize` would escape every key on each
    /// call, which doubles the cost.
    pub(super) fn write(&self, line: &mut Vec<u8>) -> io::Result<()> {
        macro_rules! write_fields {
            ($($name:ident),*) => {$(
                line.extend_from_slice(concat!(",\"", stringify!($name), "\":").as_bytes());
                serde_json::to_writer(&mut *line, &self.$name)?;
            )*};
        }
        let time = humantime::format_rfc3339_millis(self.time);
        write!(line, r#"{{"time":"{time}""#)?;
        write_fields!(sandbox, subject);
        if !self.labels.is_empty() {
            write_fields!(labels);
        }
        write_fields!(kind);
        if self.event.is_some() {
            write_fields!(event);
        }
        write_fields!(service, host, method, path, decision, reason);
        if !self.services.is_empty() {
            write_fields!(services);
        }
        if self.message.is_some() {
            write_fields!(message);
        }
        if self.remedy.is_some() {
            write_fields!(remedy);
        }
        write_fields!(
            injected_at,
            status,
            duration_ms,
            request_bytes,
            response_bytes
        );
        if self.count.is_some() {
            write_fields!(count);
        }
        if self.incomplete {
            write_fields!(incomplete);
        }
        line.write_all(b"}\n")
    }

    pub(super) fn into_owned(self) -> Record<'static> {
        let to_owned = |text: Cow<'_, str>| Cow::Owned(text.into_owned());
        Record {
            time: self.time,
            sandbox: to_owned(self.sandbox),
            subject: self.subject.map(to_owned),
            labels: Cow::Owned(self.labels.into_owned()),
            kind: self.kind,
            event: self.event,
            service: self.service.map(to_owned),
            services: Cow::Owned(self.services.into_owned()),
            host: to_owned(self.host),
            method: to_owned(self.method),
            path: to_owned(self.path),
            decision: self.decision,
            reason: self.reason,
            message: self.message.map(to_owned),
            remedy: self.remedy.map(to_owned),
            injected_at: self.injected_at.map(to_owned),
            status: self.status,
            duration_ms: self.duration_ms,
            request_bytes: self.request_bytes,
            response_bytes: self.response_bytes,
            count: self.count,
            incomplete: self.incomplete,
        }
    }
}

/// Returns `text` with all but printable ASCII escaped. Output beyond `limit` bytes is replaced
/// with `...`.
pub fn escape_for_terminal(text: &str, limit: usize) -> Cow<'_, str> {
    let is_printable = |byte: u8| matches!(byte, b' '..=b'~');
    // `fold` has no early exit, so the compiler can vectorize it.
    if text.len() <= limit
        && text
            .bytes()
            .fold(true, |is_valid, byte| is_valid & is_printable(byte))
    {
        return Cow::Borrowed(text);
    }
    let mut escaped = String::new();
    for character in text.chars() {
        if escaped.len() >= limit {
            escaped.push_str("...");
            break;
        }
        if u8::try_from(character).is_ok_and(is_printable) {
            escaped.push(character);
        } else {
            escaped.extend(character.escape_default());
        }
    }
    Cow::Owned(escaped)
}

fn deserialize_rfc3339<'de, D: Deserializer<'de>>(input: D) -> Result<SystemTime, D::Error> {
    humantime::parse_rfc3339(&String::deserialize(input)?).map_err(D::Error::custom)
}
