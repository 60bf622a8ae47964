//! Decides whether a value in a response is an echo of the request.
//!
//! Only a whole value matches. If a part did, the sandbox could send a token's known prefix, and
//! get the token unsealed.

use base64::Engine as _;
use base64::engine::general_purpose::{STANDARD_NO_PAD, URL_SAFE_NO_PAD};
use bytes::Bytes;
use http::HeaderMap;
use http::header::CONTENT_TYPE;
use http::request::Parts;
use memchr::memmem;

use crate::authz::query::get_path_and_query;
use crate::scan::{Framing, SecretMatcher};

/// A shorter value matches only as it is written, because its encodings occur by chance.
const MIN_NORMALIZED_LENGTH: usize = 8;
/// How many layers of escapes are decoded. A request with more counts as unread.
const MAX_ESCAPE_DEPTH: usize = 8;
/// The normalized names of the charsets in which ASCII has its own bytes, apart from NULs.
const READABLE_CHARSETS: [&str; 6] = ["utf8", "utf16", "utf32", "usascii", "iso8859", "windows125"];

/// What the sandbox sent in one request, before any secret was injected.
#[derive(Clone)]
pub(super) struct SentText {
    /// The target, the headers and the trailers.
    fields: Vec<u8>,
    /// With its content encoding removed. `None` if it wasn't read.
    body: Option<Bytes>,
}

/// A [`SentText`] that is ready to be searched.
pub(super) struct EchoDetector {
    raw: [Bytes; 2],
    normalized: Vec<Vec<u8>>,
    /// Whether all of the request is known.
    pub is_complete: bool,
}

impl SentText {
    /// Records `head`, and its decoded `body` if that was read.
    pub fn new(head: &Parts, body: Option<&[u8]>) -> Self {
        let mut sent = Self {
            fields: get_path_and_query(&head.uri).into(),
            body: (body.filter(|body| is_readable(&head.headers, body)))
                .map(Bytes::copy_from_slice),
        };
        sent.add_fields(&head.headers);
        sent
    }

    /// Records the headers or trailers `fields`.
    pub fn add_fields(&mut self, fields: &HeaderMap) {
        for (name, value) in fields {
            for part in [&b"\n"[..], name.as_ref(), b": ", value.as_bytes()] {
                self.fields.extend_from_slice(part);
            }
        }
    }

    /// Returns the most memory that the text and its two normalized forms use.
    pub fn retained_bytes(&self) -> usize {
        3 * self.byte_count()
    }

    /// Returns the size of the text.
    pub fn byte_count(&self) -> usize {
        self.fields.len() + self.body.as_ref().map_or(0, Bytes::len)
    }
}

/// Returns whether this module can read `body` as a server would.
fn is_readable(headers: &HeaderMap, body: &[u8]) -> bool {
    let has_readable_charsets = |text: &[u8]| {
        let normalized = keep_alphanumerics(text);
        memmem::find_iter(&normalized, "charset").all(|index| {
            let name = &normalized[index + "charset".len()..];
            (READABLE_CHARSETS.iter()).any(|known| name.starts_with(known.as_bytes()))
        })
    };
    let mut media_types = headers.get_all(CONTENT_TYPE).iter();
    body.is_empty()
        || !Framing::is_enveloped(headers)
            && media_types.all(|value| {
                let is_multipart = keep_alphanumerics(value.as_bytes()).starts_with(b"multipart");
                has_readable_charsets(value.as_bytes())
                    && (!is_multipart || has_readable_charsets(body))
            })
}

impl EchoDetector {
    pub fn new(sent: &SentText) -> Self {
        let body = sent.body.clone().unwrap_or_default();
        let raw = [Bytes::copy_from_slice(&sent.fields), body];
        let mut normalized: Vec<_> = raw.iter().map(|text| normalize(text)).collect();
        // Go's multipart reader decodes this transfer encoding without being asked to.
        if memmem::find(&keep_alphanumerics(&raw[1]), b"quotedprintable").is_some() {
            let escaped = raw[1].iter().map(|&it| if it == b'=' { b'%' } else { it });
            normalized.push(normalize(&escaped.collect::<Vec<_>>()));
        }
        Self {
            is_complete: sent.body.is_some() && normalized.iter().all(Option::is_some),
            normalized: normalized.into_iter().flatten().collect(),
            raw,
        }
    }

    /// Returns whether the request has `value`, an encoding of it, or what it is an encoding of.
    pub fn contains(&self, value: &str) -> bool {
        if value.len() < MIN_NORMALIZED_LENGTH {
            return (self.raw.iter()).any(|text| memmem::find(text, value.as_bytes()).is_some());
        }
        let unescaped = unescape_all(value.as_bytes()).unwrap_or_default();
        let unpadded: Vec<_> = (unescaped.iter().copied())
            .filter(|byte| !b"=\"".contains(byte))
            .collect();
        let decodings = [
            STANDARD_NO_PAD.decode(&unpadded).ok(),
            URL_SAFE_NO_PAD.decode(&unpadded).ok(),
            decode_hex(&unpadded),
        ];
        // Dropping the other bytes of a binary decoding would leave only a part of the value.
        let decodings = (decodings.into_iter().flatten()).filter(|decoded| decoded.is_ascii());
        let mut needles = (decodings.chain([unescaped])).map(|text| keep_alphanumerics(&text));
        let matcher = SecretMatcher::new([value.as_bytes()]);
        needles.any(|needle| {
            needle.len() >= MIN_NORMALIZED_LENGTH
                && (self.normalized.iter()).any(|text| memmem::find(text, &needle).is_some())
        }) || self.raw.iter().any(|text| matcher.matches_bytes(text))
    }
}

/// Returns the letters and digits of `text` in lower case, after decoding its escapes. Returns
/// `None` if they are nested too deeply.
pub(super) fn normalize(text: &[u8]) -> Option<Vec<u8>> {
    Some(keep_alphanumerics(&unescape_all(text)?))
}

fn keep_alphanumerics(text: &[u8]) -> Vec<u8> {
    let kept = text.iter().filter(|byte| byte.is_ascii_alphanumeric());
    kept.map(u8::to_ascii_lowercase).collect()
}

fn unescape_all(text: &[u8]) -> Option<Vec<u8>> {
    // Without its NULs, ASCII in UTF-16 or UTF-32 is ASCII.
    let mut text: Vec<_> = text.iter().copied().filter(|byte| *byte != 0).collect();
    for _ in 0..=MAX_ESCAPE_DEPTH {
        let (mut output, mut rest) = (Vec::with_capacity(text.len()), &text[..]);
        while let Some(&first) = rest.first() {
            let (byte, length) = parse_escape(rest).unwrap_or((first, 1));
            output.push(byte);
            rest = &rest[length..];
        }
        if output.len() == text.len() {
            return Some(output);
        }
        text = output;
    }
    None
}

/// Returns the byte and the length of the URL, JSON or XML escape that starts `text`.
fn parse_escape(text: &[u8]) -> Option<(u8, usize)> {
    let parse_fixed = |start, end| Some((parse_number(text.get(start..end)?, 16)?, end));
    match text {
        [b'%' | b'\\', b'u', ..] => parse_fixed(2, 6),
        [b'\\', b'x', ..] => parse_fixed(2, 4),
        [b'%', ..] => parse_fixed(1, 3),
        [b'&', rest @ ..] => {
            let length = rest.iter().take(16).position(|byte| *byte == b';')?;
            let byte = match &rest[..length] {
                [b'#', b'x' | b'X', digits @ ..] => parse_number(digits, 16)?,
                [b'#', digits @ ..] => parse_number(digits, 10)?,
                b"amp" => b'&',
                b"lt" | b"gt" | b"quot" | b"apos" => b'"',
                _ => return None,
            };
            Some((byte, length + 2))
        }
        _ => None,
    }
}

fn parse_number(digits: &[u8], radix: u32) -> Option<u8> {
    u8::from_str_radix(str::from_utf8(digits).ok()?, radix).ok()
}

fn decode_hex(text: &[u8]) -> Option<Vec<u8>> {
    text.chunks(2).map(|pair| parse_number(pair, 16)).collect()
}
