//! Decodes request paths, and detects those that servers parse in different ways.

use std::borrow::Cow;

use percent_encoding::percent_decode_str;

/// The reason that a server might parse a path differently from the route rules.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PathError {
    #[error("the path doesn't start at the root")]
    NotAbsolute,
    #[error("the path has a `.` or `..` segment")]
    DotSegment,
    #[error("the path has an encoded `/`")]
    EncodedSeparator,
    #[error("the path has a backslash")]
    Backslash,
    #[error("the path has a `;`")]
    Parameter,
    #[error("the path has a control character")]
    Control,
    #[error("the path has a malformed percent-escape, or isn't UTF-8")]
    BadEncoding,
    #[error("the path starts with `//`, which some servers read as a host")]
    LeadingSlashes,
}

/// Fails unless every server would split `raw_path` into the same segments.
pub fn validate_unambiguous(raw_path: &str) -> Result<(), PathError> {
    parse_unambiguous(raw_path).map(drop)
}

/// Like [`validate_unambiguous`], but returns the decoded path.
pub(crate) fn parse_unambiguous(raw_path: &str) -> Result<DecodedPath<'_>, PathError> {
    let path = DecodedPath::parse(raw_path)?;
    if path.has_encoded_slash {
        return Err(PathError::EncodedSeparator);
    }
    Ok(path)
}

/// A path whose only possible ambiguity is an encoded `/`. It does not allocate if there are no
/// escapes.
pub(crate) struct DecodedPath<'a> {
    /// Percent-decoded once, as by a server.
    pub decoded: Cow<'a, str>,
    /// Percent-decoded twice, as by a gateway and then a server.
    pub double_decoded: Cow<'a, str>,
    /// Whether either decoding produces an additional `/`.
    pub has_encoded_slash: bool,
}

impl<'a> DecodedPath<'a> {
    /// Returns the path before its first encoded `?` or `#`, where a gateway that decodes before it
    /// forwards may end it.
    pub fn find_truncated(&self) -> Option<&str> {
        memchr::memchr2(b'?', b'#', self.double_decoded.as_bytes())
            .map(|end| &self.double_decoded[..end])
    }

    /// Decodes `raw_path`. Fails on any ambiguity except an encoded `/` or repeated slashes.
    pub fn parse(raw_path: &'a str) -> Result<Self, PathError> {
        if !raw_path.starts_with('/') {
            return Err(PathError::NotAbsolute);
        }
        let mut decoded = Self {
            decoded: raw_path.into(),
            double_decoded: raw_path.into(),
            has_encoded_slash: false,
        };
        if raw_path.contains('%') {
            decoded.decoded = percent_decode(raw_path)?;
            let double_decoded = percent_decode_str(&decoded.decoded).decode_utf8_lossy();
            decoded.has_encoded_slash =
                double_decoded.matches('/').count() != raw_path.matches('/').count();
            decoded.double_decoded = double_decoded.into_owned().into();
        }
        for byte in decoded.double_decoded.bytes() {
            match byte {
                b'\\' => return Err(PathError::Backslash),
                b';' => return Err(PathError::Parameter),
                _ if byte.is_ascii_control() => return Err(PathError::Control),
                _ => {}
            }
        }
        let is_dot_segment =
            |segment: &str| segment.starts_with('.') && trim_padding(segment).is_empty();
        if decoded.double_decoded.contains("/.")
            && split_segments(&decoded.double_decoded).any(is_dot_segment)
        {
            return Err(PathError::DotSegment);
        }
        Ok(decoded)
    }
}

/// Returns the non-empty segments of `path`.
pub(crate) fn split_segments(path: &str) -> impl Iterator<Item = &str> + Clone {
    path.split('/').filter(|segment| !segment.is_empty())
}

/// Returns `segment` without trailing dots and spaces, which servers on Windows ignore.
pub(crate) fn trim_padding(segment: &str) -> &str {
    segment.trim_end_matches(['.', ' '])
}

/// Returns whether [`trim_padding`] would shorten `segment`.
pub(crate) fn is_padded(segment: &str) -> bool {
    matches!(segment.as_bytes(), [.., b'.' | b' '])
}

/// Percent-decodes `text`. Fails on a malformed escape or invalid UTF-8.
pub(crate) fn percent_decode(text: &str) -> Result<Cow<'_, str>, PathError> {
    let starts_with_hex = |rest: &str| {
        let digits = rest.as_bytes().get(..2);
        digits.is_some_and(|digits| digits.iter().all(u8::is_ascii_hexdigit))
    };
    if !text.split('%').skip(1).all(starts_with_hex) {
        return Err(PathError::BadEncoding);
    }
    let decoded = percent_decode_str(text).decode_utf8();
    decoded.map_err(|_| PathError::BadEncoding)
}

#[cfg(test)]
mod tests {
    use super::{PathError::*, *};

    #[test]
    fn unambiguous_path_is_accepted() {
        for path in [
            "/",
            "/monitoring/queries//01b2",
            "/.well-known/x",
            "/compare/a...b",
            "/caf%C3%A9/100%25/a%2520b",
        ] {
            assert_eq!(validate_unambiguous(path), Ok(()), "{path}");
        }
    }

    #[test]
    fn ambiguous_path_returns_specific_error() {
        for (path, expected_error) in [
            ("*", NotAbsolute),
            ("/a/../b", DotSegment),
            ("/a/.", DotSegment),
            ("/a/%2e%2E/b", DotSegment),
            ("/a/%252e%252e/b", DotSegment),
            ("/a/..%20/b", DotSegment),
            ("/a%2f..%2fb", DotSegment),
            ("/a%2Fb", EncodedSeparator),
            ("/a%252fb", EncodedSeparator),
            ("/a\\b", Backslash),
            ("/a%5cb", Backslash),
            ("/a/..;/b", Parameter),
            ("/a%00", Control),
            ("/a%", BadEncoding),
            ("/%u002e", BadEncoding),
            ("/%c0%af", BadEncoding),
        ] {
            assert_eq!(validate_unambiguous(path), Err(expected_error), "{path}");
        }
    }
}
