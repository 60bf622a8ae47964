//! Matches the encodings in which a server might reflect a secret.

use std::fmt;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD_NO_PAD, URL_SAFE_NO_PAD};
use http::HeaderMap;
use zeroize::Zeroizing;

use super::{HoldBack, PatternSet};

type EncodedSecret = Zeroizing<Vec<u8>>;

/// Matches secrets that are raw, escaped, or encoded in base64 or hex. Its copies of the secrets
/// are zeroized on drop.
pub struct SecretMatcher {
    secrets: Vec<EncodedSecret>,
    patterns: PatternSet,
    hold_back: HoldBack,
}

impl fmt::Debug for SecretMatcher {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("SecretMatcher")
            .finish_non_exhaustive()
    }
}

impl SecretMatcher {
    /// Returns a matcher for all of `secrets`.
    pub fn new<'a>(secrets: impl IntoIterator<Item = &'a [u8]>) -> Self {
        let secrets: Vec<_> = secrets.into_iter().collect();
        Self {
            secrets: secrets.iter().map(|it| it.to_vec().into()).collect(),
            patterns: PatternSet::new(secrets.iter().flat_map(|secret| list_encodings(secret)))
                .ignoring_separators(),
            hold_back: HoldBack::for_secrets(&secrets),
        }
    }

    /// Returns a matcher for the secrets of all `matchers`.
    pub fn join(matchers: &[impl AsRef<Self>]) -> Self {
        let secrets = matchers.iter().flat_map(|it| &it.as_ref().secrets);
        Self::new(secrets.map(|secret| secret.as_slice()))
    }

    /// Returns whether a name or value in `headers` contains a secret.
    pub fn matches_headers(&self, headers: &HeaderMap) -> bool {
        self.patterns.find_header(headers).is_some()
    }

    /// Returns whether `text` contains a secret.
    pub fn matches_bytes(&self, text: &[u8]) -> bool {
        self.patterns.find(text).is_some()
    }

    /// Returns the patterns for a [`StreamScanner`](super::StreamScanner).
    pub fn patterns(&self) -> &PatternSet {
        &self.patterns
    }

    /// Returns the rule by which a [`StreamScanner`](super::StreamScanner) withholds incomplete
    /// secrets.
    pub fn hold_back(&self) -> HoldBack {
        self.hold_back
    }
}

fn list_encodings(secret: &[u8]) -> Vec<EncodedSecret> {
    // Header names are scanned in lower case, but forwarded in their original case.
    let mut encodings = vec![
        EncodedSecret::new(secret.to_vec()),
        EncodedSecret::new(secret.to_ascii_lowercase()),
    ];
    if !secret.iter().all(u8::is_ascii_graphic) {
        let encoded = form_urlencoded::byte_serialize(secret).flat_map(str::bytes);
        encodings.push(EncodedSecret::new(encoded.collect()));
    }
    for digits in [b"0123456789abcdef", b"0123456789ABCDEF"] {
        let encode = |byte: &u8| [byte >> 4, byte & 15].map(|digit| digits[usize::from(digit)]);
        encodings.push(EncodedSecret::new(secret.iter().flat_map(encode).collect()));
    }
    for engine in [&STANDARD_NO_PAD, &URL_SAFE_NO_PAD] {
        encodings.extend((0..3).map(|offset| encode_base64_infix(engine, secret, offset)));
    }
    encodings
}

/// Returns the base64 characters that depend only on `secret` when `offset` bytes precede it.
fn encode_base64_infix(engine: &impl Engine, secret: &[u8], offset: usize) -> EncodedSecret {
    let shifted = EncodedSecret::new([&[0; 2][..offset], secret].concat());
    let encoded = Zeroizing::new(engine.encode(&shifted));
    let range = (offset * 8).div_ceil(6)..shifted.len() * 8 / 6;
    EncodedSecret::new(encoded.as_bytes().get(range).unwrap_or_default().to_vec())
}
