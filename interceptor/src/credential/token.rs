//! The real token.

use std::fmt;
use std::path::Path;

use anyhow::{Context, bail, ensure};
use zeroize::Zeroizing;

use super::blocking::run_blocking;
use super::paste_error::detect_paste_error;
use crate::secret_file::{self, Inode};

/// A secret of printable ASCII, and therefore a valid header value. It implements neither
/// `Display`, `Serialize` nor `Clone`, and is zeroed on drop.
pub struct Token(Zeroizing<String>);

impl Token {
    /// Returns the plaintext, which must not be logged or sent to a sandbox.
    pub fn expose(&self) -> &str {
        &self.0
    }

    pub(super) fn duplicate(&self) -> Self {
        Self(self.0.clone())
    }

    pub(super) fn parse(bytes: &[u8]) -> anyhow::Result<Self> {
        Self::validate(secret_file::parse_single_line(bytes)?)
    }

    /// Reads the token at `path` on a separate thread. Returns `None` if `path` is `None`.
    pub(super) async fn read_optional(path: Option<&Path>) -> anyhow::Result<Option<Self>> {
        let Some(path) = path.map(Path::to_owned) else {
            return Ok(None);
        };
        let read = move || {
            Self::validate(secret_file::read_secret(&path)?)
                .with_context(|| format!("can't use {}", path.display()))
        };
        run_blocking(read).await.map(Some)
    }

    pub(super) fn read_inode(file: &Inode) -> anyhow::Result<Self> {
        Self::validate(secret_file::read_inode(file)?)
    }

    fn validate(line: Zeroizing<String>) -> anyhow::Result<Self> {
        ensure!(
            line.bytes().all(|byte| matches!(byte, b' '..=b'~')),
            "the token contains a character that is not printable ASCII, possibly an invisible one"
        );
        if let Some(problem) = detect_paste_error(&line) {
            bail!("the token {problem}: keep only the token");
        }
        Ok(Self(line))
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Token(..)")
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    #[test]
    fn parse_accepts_bom_utf16_and_surrounding_whitespace() {
        let units = || "\u{feff}ver:1-a+b/c=\r\n".encode_utf16();
        let encodings: [Vec<u8>; 5] = [
            "ver:1-a+b/c=".into(),
            "ver:1-a+b/c=\n".into(),
            "\u{feff}\r\n \tver:1-a+b/c=\u{a0} \r\n\r\n".into(),
            units().flat_map(u16::to_le_bytes).collect(),
            units().flat_map(u16::to_be_bytes).collect(),
        ];
        for bytes in encodings {
            assert_eq!(Token::parse(&bytes).unwrap().expose(), "ver:1-a+b/c=");
        }
        for token in ["QUJDRA==", "ATATT3xFf=0A1B", "abcd efgh ijkl"] {
            assert_eq!(Token::parse(token.as_bytes()).unwrap().expose(), token);
        }
    }

    #[test]
    fn parse_error_names_cause_without_quoting_input() {
        let oversized = "hunter2".repeat(5000);
        for (bytes, cause) in [
            (&b" \r\n"[..], "empty"),
            (b"# mine\nhunter2\n", "more than one line"),
            (b"\"hunter2\"\n", "in quotes"),
            (b"bearer hunter2", "a header"),
            (b"export TOKEN=hunter2", "assignment"),
            (b"API_KEY=hunter2", "assignment"),
            (br#"{"access_token":"hunter2"}"#, "JSON"),
            ("hunter2\u{200b}".as_bytes(), "invisible"),
            (b"hunter2\xff", "not text"),
            (oversized.as_bytes(), "limit of 32768 bytes"),
        ] {
            let message = format!("{:#}", Token::parse(bytes).unwrap_err());
            assert!(
                message.contains(cause) && !message.contains("hunter2"),
                "{message}"
            );
        }
        assert_eq!(
            format!("{:?}", Token::parse(b"hunter2").unwrap()),
            "Token(..)"
        );
    }

    proptest! {
        #![proptest_config(Config {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Config::default()
        })]

        #[test]
        fn parsed_token_is_valid_header_value(text in "[ -~]{0,8}(?s:.){0,2}[ -~\r\n]{0,8}") {
            if let Ok(secret) = Token::parse(text.as_bytes()) {
                let value = http::HeaderValue::from_str(secret.expose()).unwrap();
                prop_assert!(!value.is_empty() && value.to_str().is_ok());
                prop_assert!(text.contains(secret.expose()));
            }
        }
    }
}
