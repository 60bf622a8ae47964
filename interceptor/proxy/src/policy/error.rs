//! Policy errors. They name the file, line and key, and never quote a value.

use std::fmt;

/// One component of the path from the document's root to a value.
#[derive(Clone, Debug)]
pub(super) enum KeyPathSegment {
    Key(String),
    Index(usize),
}

/// An invalid policy. Displayed as `file:line: service.github.token: message`.
#[derive(Clone, Debug)]
pub struct PolicyError {
    /// `file` or `file:line`.
    pub(super) source_location: Option<String>,
    pub(super) key_path: Vec<KeyPathSegment>,
    message: String,
}

impl PolicyError {
    pub(super) fn new(message: impl fmt::Display) -> Self {
        Self {
            source_location: None,
            key_path: Vec::new(),
            message: message.to_string(),
        }
    }

    /// Returns an error with `message` about `key`.
    pub(super) fn at_key(key: &str, message: impl fmt::Display) -> Self {
        Self::new(message).prepend_key(key)
    }

    /// Prepends `key` to the key path.
    pub(super) fn prepend_key(mut self, key: &str) -> Self {
        self.key_path.insert(0, KeyPathSegment::Key(key.to_owned()));
        self
    }

    /// Prepends `key[index]` to the key path.
    pub(super) fn prepend_item(mut self, key: &str, index: usize) -> Self {
        self.key_path.insert(0, KeyPathSegment::Index(index));
        self.prepend_key(key)
    }
}

impl fmt::Display for PolicyError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(source_location) = &self.source_location {
            write!(formatter, "{source_location}: ")?;
        }
        for (depth, segment) in self.key_path.iter().enumerate() {
            let dot = if depth == 0 { "" } else { "." };
            match segment {
                KeyPathSegment::Key(key) if is_safe_to_display(key) => {
                    write!(formatter, "{dot}{key}")?
                }
                KeyPathSegment::Key(_) => write!(formatter, "{dot}…")?,
                KeyPathSegment::Index(index) => write!(formatter, "[{index}]")?,
            }
        }
        let colon = if self.key_path.is_empty() { "" } else { ": " };
        write!(formatter, "{colon}{}", self.message)
    }
}

impl std::error::Error for PolicyError {}

/// Returns whether `text` consists of short words, so that it is a key and not a token.
fn is_safe_to_display(text: &str) -> bool {
    text.split(['_', '-', '.', ':', '*']).all(|word| {
        let letters = word.trim_end_matches(|c: char| c.is_ascii_digit());
        let is_alphabetic = letters.bytes().all(|byte| byte.is_ascii_alphabetic());
        is_alphabetic && letters.len() <= 18 && word.len() - letters.len() <= 5
    })
}
