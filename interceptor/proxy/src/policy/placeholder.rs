//! The string that a sandbox receives instead of a token.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use base64::Engine as _;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::base::host::is_name_byte;
use crate::base::value::ValueError;
use crate::base::value::impl_serde_via_str;

/// The format of a placeholder: "opaque" is random text, and "jwt" a JSON Web Token.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum PlaceholderFormat {
    #[default]
    Opaque,
    Jwt,
}

/// Exactly 72 letters, digits, `_` and `-`, with two `.` in a JWT. They need no escaping in JSON or
/// URLs. It is not a secret.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Placeholder(Arc<str>);
impl_serde_via_str!(Placeholder);

impl Placeholder {
    /// The length of every placeholder, in bytes.
    pub const LENGTH: usize = 72;
    /// Leaves 200 random bits, so that a third party cannot guess a placeholder and insert it in
    /// data.
    pub(super) const MAX_PREFIX_LENGTH: usize = 32;

    /// Generates a placeholder that starts with `prefix`, a service's `placeholder_prefix`.
    pub fn random(prefix: &str) -> Self {
        const ALPHABET: &[u8; 32] = b"abcdefghijklmnopqrstuvwxyz234567";
        let mut random_bytes = [0; Self::LENGTH];
        aws_lc_rs::rand::fill(&mut random_bytes).expect("the system has a random source");
        let random_bytes = random_bytes.map(|byte| ALPHABET[usize::from(byte) % ALPHABET.len()]);
        let prefix = prefix.bytes().filter(|byte| is_name_byte(*byte));
        let bytes = prefix.take(Self::MAX_PREFIX_LENGTH).chain(random_bytes);
        let text: String = bytes.take(Self::LENGTH).map(char::from).collect();
        Self(text.into())
    }

    /// Generates a JWT that expires in 2100. Its signature is 152 random bits.
    pub fn random_jwt() -> Self {
        let mut signature = [0; 19];
        aws_lc_rs::rand::fill(&mut signature).expect("the system has a random source");
        let parts: [&[u8]; 3] = [br#"{"alg":"HS256"}"#, br#"{"exp":4102444800}"#, &signature];
        Self(
            parts
                .map(|part| URL_SAFE_NO_PAD.encode(part))
                .join(".")
                .into(),
        )
    }

    /// Returns the placeholder's format.
    pub fn format(&self) -> PlaceholderFormat {
        match self.0.contains('.') {
            true => PlaceholderFormat::Jwt,
            false => PlaceholderFormat::Opaque,
        }
    }

    /// Returns the placeholder's text.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for Placeholder {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let is_valid_part = |part: &str| !part.is_empty() && part.bytes().all(is_name_byte);
        if text.len() != Self::LENGTH
            || !matches!(text.split('.').count(), 1 | 3)
            || !text.split('.').all(is_valid_part)
        {
            return Err(ValueError::new(
                "a placeholder is exactly 72 letters, digits, `_` and `-`, with two `.` in a JWT",
            ));
        }
        Ok(Self(text.into()))
    }
}

impl fmt::Display for Placeholder {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}
