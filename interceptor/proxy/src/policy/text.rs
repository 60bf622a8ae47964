//! Generic value types of the policy document.

use std::fmt;
use std::marker::PhantomData;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::de::value::MapAccessDeserializer;
use serde::de::{Error, IntoDeserializer, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

use crate::base::value::{ValueError, impl_serde_via_str};

/// A non-empty, single-line string with leading and trailing whitespace removed.
#[derive(Clone, Debug)]
pub(super) struct NonEmptyString(pub String);
impl_serde_via_str!(NonEmptyString);

impl FromStr for NonEmptyString {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        if text.is_empty() || text.contains(char::is_control) {
            return Err(ValueError::new(
                "expected a non-empty string without control characters",
            ));
        }
        Ok(Self(text.to_owned()))
    }
}

impl fmt::Display for NonEmptyString {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

/// A value written as a string or as a table. Unlike `#[serde(untagged)]`, it preserves the error
/// of the variant that was used.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[serde(untagged)]
#[schemars(inline, description = "")]
pub(super) enum StringOrTable<S, T> {
    String(S),
    Table(T),
}

impl<'de, S: Deserialize<'de>, T: Deserialize<'de>> Deserialize<'de> for StringOrTable<S, T> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        struct StringOrTableVisitor<S, T>(PhantomData<(S, T)>);

        impl<'de, S: Deserialize<'de>, T: Deserialize<'de>> Visitor<'de> for StringOrTableVisitor<S, T> {
            type Value = StringOrTable<S, T>;

            fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                formatter.write_str("a string or a table")
            }

            fn visit_str<E: Error>(self, text: &str) -> Result<Self::Value, E> {
                S::deserialize(text.trim().into_deserializer()).map(StringOrTable::String)
            }

            fn visit_map<M: MapAccess<'de>>(self, table: M) -> Result<Self::Value, M::Error> {
                T::deserialize(MapAccessDeserializer::new(table)).map(StringOrTable::Table)
            }
        }

        input.deserialize_any(StringOrTableVisitor(PhantomData))
    }
}

/// The schema of a list that also accepts a single element without brackets.
#[derive(JsonSchema)]
#[serde(untagged)]
#[schemars(inline, description = "")]
#[expect(dead_code, reason = "only its schema is used")]
pub(super) enum OneOrMany<T> {
    One(T),
    Many(Vec<T>),
}
