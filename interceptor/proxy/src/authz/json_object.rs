//! Parses a JSON body that has only one interpretation, and edits it without changing other values.

use std::fmt;

use bytes::Bytes;
use http::HeaderMap;
use http::header::CONTENT_TYPE;
use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;
use serde_path_to_error::Segment;

use crate::base::refusal::{Reason, Refusal};
use crate::base::scheduler::count_blocking_step;
use crate::base::unique_keys::{UniqueKeys, is_same_key};

/// Marks the injection point in serialized text. Valid JSON never holds this byte.
const MARKER: u8 = 0;
const MAX_QUOTED_KEY_LENGTH: usize = 24;
const MAX_QUOTED_SEGMENTS: usize = 8;

pub(crate) struct JsonObject<'t>(Vec<(String, Member<'t>)>);

enum Member<'t> {
    Raw(&'t RawValue),
    Parsed(JsonObject<'t>),
    Set(serde_json::Value),
    InjectionPoint,
}

fn refuse_malformed(cause: impl fmt::Display) -> Refusal {
    Reason::MalformedRequest.with_message(format!(
        "the body must be one unambiguous JSON object: {cause}"
    ))
}

fn check_media_type(headers: &HeaderMap) -> Result<(), Refusal> {
    let mut values = headers.get_all(CONTENT_TYPE).iter();
    let single_value = values.next().filter(|_| values.next().is_none());
    let media = single_value.and_then(|value| value.to_str().ok()?.parse::<mime::Mime>().ok());
    let is_json = media.is_some_and(|media| {
        media.type_() == mime::APPLICATION
            && (media.subtype() == mime::JSON || media.suffix() == Some(mime::JSON))
            && media
                .params()
                .all(|(name, value)| name != mime::CHARSET || value == mime::UTF_8)
    });
    if is_json {
        Ok(())
    } else {
        Err(refuse_malformed(
            "its Content-Type isn't application/json in UTF-8",
        ))
    }
}

/// Returns the path at which truncated JSON ends, as in `messages[2].content`. Keys are the
/// sandbox's text, so only short identifiers are quoted.
pub(super) fn get_json_path_at_eof(start: &[u8]) -> Option<String> {
    let mut input = serde_json::Deserializer::from_slice(start);
    let error = serde_path_to_error::deserialize::<_, UniqueKeys<false>>(&mut input).err()?;
    let is_word = |key: &str| {
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'_';
        key.len() <= MAX_QUOTED_KEY_LENGTH && key.bytes().all(is_plain)
    };
    let steps = error.path().iter().take(MAX_QUOTED_SEGMENTS);
    let field: String = steps
        .filter_map(|step| match step {
            Segment::Seq { index } => Some(format!("[{index}]")),
            Segment::Map { key } if is_word(key) => Some(format!(".{key}")),
            Segment::Map { .. } => Some(".…".to_owned()),
            Segment::Enum { .. } | Segment::Unknown => None,
        })
        .collect();
    (error.inner().is_eof() && !field.is_empty()).then(|| field.trim_start_matches('.').to_owned())
}

impl<'t> JsonObject<'t> {
    /// Parses the decoded `body` of a request with `headers`.
    pub fn parse_request(headers: &HeaderMap, body: &'t [u8]) -> Result<Self, Refusal> {
        check_media_type(headers)?;
        let text = str::from_utf8(body).map_err(refuse_malformed)?;
        serde_json::from_str::<UniqueKeys<true>>(text).map_err(refuse_malformed)?;
        serde_json::from_str(text).map_err(|_| refuse_malformed("it is another kind of value"))
    }

    fn find_entry(&mut self, key: &str) -> Option<&mut (String, Member<'t>)> {
        self.0.iter_mut().find(|(other, _)| is_same_key(other, key))
    }

    pub fn has_exact_key(&self, key: &str) -> bool {
        self.0.iter().any(|(other, _)| other == key)
    }

    pub fn has_key(&mut self, key: &str) -> bool {
        self.find_entry(key).is_some()
    }

    /// Returns the string under `key` in any letter case. Null and the empty string count as absent.
    pub fn get_string(&mut self, key: &str) -> Result<Option<String>, Refusal> {
        let Some((_, Member::Raw(raw))) = self.find_entry(key) else {
            return Ok(None);
        };
        let text = serde_json::from_str::<Option<String>>(raw.get());
        let text = text.map_err(|_| refuse_malformed(format_args!("{key} isn't a string")))?;
        Ok(text.filter(|text| !text.is_empty()))
    }

    /// Returns the object under `key` in any letter case. Null counts as absent.
    pub fn get_object(&mut self, key: &str) -> Result<Option<&mut Self>, Refusal> {
        let Some((_, member)) = self.find_entry(key) else {
            return Ok(None);
        };
        if let Member::Raw(raw) = member {
            let inner = serde_json::from_str::<Option<Self>>(raw.get());
            if let Some(inner) =
                inner.map_err(|_| refuse_malformed(format_args!("{key} isn't an object")))?
            {
                *member = Member::Parsed(inner);
            }
        }
        Ok(match member {
            Member::Parsed(inner) => Some(inner),
            _ => None,
        })
    }

    fn insert(&mut self, key: &str, member: Member<'t>) {
        match self.find_entry(key) {
            Some(entry) => *entry = (key.to_owned(), member),
            None => self.0.push((key.to_owned(), member)),
        }
    }

    /// Removes `key`, in any letter case.
    pub fn remove(&mut self, key: &str) {
        self.0.retain(|(other, _)| !is_same_key(other, key));
    }

    pub fn set_string(&mut self, key: &str, text: &str) {
        self.insert(key, Member::Set(text.into()));
    }

    /// Replaces the value under `key` with the injection point.
    pub fn mark_injection_point(&mut self, key: &str) {
        self.insert(key, Member::InjectionPoint);
    }

    pub fn serialize(&self) -> Bytes {
        let mut text = Vec::new();
        self.write(&mut text);
        text.into()
    }

    /// Returns valid JSON, with `null` at each injection point.
    pub fn serialize_with_null_marker(&self) -> Bytes {
        let text = self.serialize();
        let parts: Vec<_> = text.split(|byte| *byte == MARKER).collect();
        parts.join(&b"null"[..]).into()
    }

    /// Returns the text, and for each injection point the offset of its one byte and its keys.
    pub fn serialize_with_marker_paths(&self) -> (Bytes, Vec<(usize, Vec<String>)>) {
        let text = self.serialize();
        let markers = memchr::memchr_iter(MARKER, &text).zip(self.list_marker_paths());
        (text.clone(), markers.collect())
    }

    fn list_marker_paths(&self) -> Vec<Vec<String>> {
        let paths = self.0.iter().flat_map(|(key, member)| {
            let inner_paths = match member {
                Member::Parsed(inner) => inner.list_marker_paths(),
                Member::InjectionPoint => vec![Vec::new()],
                _ => Vec::new(),
            };
            (inner_paths.into_iter()).map(move |path| [vec![key.clone()], path].concat())
        });
        paths.collect()
    }

    /// Returns the text before and after the injection point.
    pub fn serialize_around_marker(&self) -> Option<(Bytes, Bytes)> {
        let text = self.serialize();
        let index = memchr::memchr(MARKER, &text)?;
        Some((text.slice(..index), text.slice(index + 1..)))
    }

    fn write(&self, text: &mut Vec<u8>) {
        text.push(b'{');
        for (index, (key, member)) in self.0.iter().enumerate() {
            count_blocking_step();
            if index > 0 {
                text.push(b',');
            }
            text.extend(serde_json::Value::from(key.as_str()).to_string().as_bytes());
            text.push(b':');
            match member {
                Member::Raw(raw) => text.extend(raw.get().as_bytes()),
                Member::Parsed(inner) => inner.write(text),
                Member::Set(value) => text.extend(value.to_string().as_bytes()),
                Member::InjectionPoint => text.push(MARKER),
            }
        }
        text.push(b'}');
    }
}

impl<'t> Deserialize<'t> for JsonObject<'t> {
    fn deserialize<D: Deserializer<'t>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(JsonObject(Vec::new()))
    }
}

impl<'t> Visitor<'t> for JsonObject<'t> {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'t>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((key, raw)) = map.next_entry()? {
            count_blocking_step();
            self.0.push((key, Member::Raw(raw)));
        }
        Ok(self)
    }
}
