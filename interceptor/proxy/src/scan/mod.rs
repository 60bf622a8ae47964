//! Detects placeholders and secrets in streams. It performs no I/O and does not depend on the
//! policy.
//!
//! A [`StreamScanner`] decodes a stream according to its [`Framing`] and [`ContentEncoding`]. A
//! [`Scanner`] searches the decoded bytes for the patterns of a [`PatternSet`], raw or escaped.

mod content_encoding;
mod decoder;
mod decompressor;
mod escapes;
mod event_stream;
mod framing;
mod hold_back;
mod literals;
mod pattern_set;
mod secret_matcher;
mod separators;
mod stream_scanner;

#[cfg(test)]
mod tests;

pub use content_encoding::{Compression, ContentEncoding, DecodeError, UnsupportedEncoding};
pub use decoder::Decoder;
pub use framing::Framing;
pub use hold_back::HoldBack;
pub use pattern_set::{PatternSet, Scanner};
pub use secret_matcher::SecretMatcher;
pub use stream_scanner::{ScanError, ScanProgress, StreamScanner};
