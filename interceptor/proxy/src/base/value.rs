//! Serde support for string-valued types, with errors that never quote the value.

use std::borrow::Cow;
use std::fmt;

use serde::de::{Expected, Unexpected};

/// The reason that a value is invalid. It never contains the value.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ValueError(Cow<'static, str>);

impl ValueError {
    /// Returns an error with `message`, which must not quote the value.
    pub(crate) fn new(message: impl Into<Cow<'static, str>>) -> Self {
        Self(message.into())
    }
}

/// Replaces serde's own wording, which quotes the offending value.
impl serde::de::Error for ValueError {
    fn custom<T: fmt::Display>(message: T) -> Self {
        Self::new(message.to_string())
    }

    fn invalid_type(_: Unexpected<'_>, expected: &dyn Expected) -> Self {
        let expected = expected.to_string();
        let expected = match expected.as_str() {
            "u16" => "a port number, up to 65535",
            "u32" | "usize" => "a whole number",
            "path string" => "a path",
            "a boolean" => "true or false",
            "a map" => "a table",
            other => other,
        };
        Self::new(format!("expected {expected}"))
    }

    fn invalid_value(input: Unexpected<'_>, expected: &dyn Expected) -> Self {
        Self::invalid_type(input, expected)
    }

    fn unknown_variant(input: &str, expected: &'static [&'static str]) -> Self {
        Self::new(format!(
            "unknown value; {}",
            format_suggestion(input, expected)
        ))
    }

    fn unknown_field(input: &str, expected: &'static [&'static str]) -> Self {
        // `lost` is only ever written by the engine, in its saved state.
        let public: Vec<_> = expected
            .iter()
            .copied()
            .filter(|name| *name != "lost")
            .collect();
        Self::new(format!(
            "unknown key; {}",
            format_suggestion(input, &public)
        ))
    }

    fn missing_field(field: &'static str) -> Self {
        Self::new(format!("`{field}` is missing"))
    }
}

/// Returns a hint for the unknown name `input`: the most similar of `candidates`, or the list of
/// all.
pub(crate) fn format_suggestion(input: &str, candidates: &[&str]) -> String {
    match find_most_similar(input, candidates) {
        Some(name) => format!("did you mean `{name}`?"),
        None => format!("expected one of `{}`", candidates.join("`, `")),
    }
}

/// Returns the element of `candidates` that is most similar to `input`, if any is similar enough.
pub(crate) fn find_most_similar<'a>(input: &str, candidates: &[&'a str]) -> Option<&'a str> {
    let input = input.to_lowercase();
    let scored = candidates
        .iter()
        .map(|name| (strsim::jaro_winkler(&input, name), *name));
    let similar = scored.filter(|(score, _)| *score > 0.82);
    similar
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|best| best.1)
}

/// Implements `Serialize`, `Deserialize` and `JsonSchema` as a string, for a type with `FromStr`
/// and `Display`.
macro_rules! impl_serde_via_str {
    ($type:ty) => {
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
                let text = String::deserialize(input)?;
                text.trim().parse().map_err(serde::de::Error::custom)
            }
        }

        impl schemars::JsonSchema for $type {
            fn inline_schema() -> bool {
                true
            }

            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($type).into()
            }

            fn json_schema(generator: &mut schemars::SchemaGenerator) -> schemars::Schema {
                String::json_schema(generator)
            }
        }
    };
}
pub(crate) use impl_serde_via_str;
