//! Deserializes policy types from a JSON value, which came from TOML or from the control API.
//!
//! The deserializer of `serde_json` is not used, because its errors quote values.

use serde::Deserialize;
use serde::de::value::{MapDeserializer, SeqDeserializer};
use serde::de::{Deserializer, Error, IntoDeserializer, Unexpected, Visitor};
use serde_json::Value;
use serde_path_to_error::Segment;

use super::error::{KeyPathSegment, PolicyError};
use crate::base::value::ValueError;

/// Deserializes `tree`. An error has the key path of the invalid value.
pub(super) fn deserialize<'a, T: Deserialize<'a>>(tree: &'a Value) -> Result<T, PolicyError> {
    serde_path_to_error::deserialize(RedactingDeserializer(tree)).map_err(|path_error| {
        let key_path = path_error
            .path()
            .iter()
            .filter_map(|segment| match segment {
                Segment::Seq { index } => Some(KeyPathSegment::Index(*index)),
                Segment::Map { key } => Some(KeyPathSegment::Key(key.clone())),
                Segment::Enum { .. } | Segment::Unknown => None,
            });
        let mut error = PolicyError::new(path_error.inner());
        error.key_path = key_path.collect();
        error
    })
}

struct RedactingDeserializer<'a>(&'a Value);

impl<'a> IntoDeserializer<'a, ValueError> for RedactingDeserializer<'a> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

impl<'a> Deserializer<'a> for RedactingDeserializer<'a> {
    type Error = ValueError;

    fn deserialize_any<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, ValueError> {
        match self.0 {
            Value::Null => visitor.visit_unit(),
            Value::Bool(flag) => visitor.visit_bool(*flag),
            Value::Number(number) => match (number.as_u64(), number.as_i64()) {
                (Some(number), _) => visitor.visit_u64(number),
                (_, Some(number)) => visitor.visit_i64(number),
                _ => visitor.visit_f64(number.as_f64().unwrap_or(f64::NAN)),
            },
            Value::String(text) => visitor.visit_borrowed_str(text),
            Value::Array(_) => self.deserialize_seq(visitor),
            Value::Object(entries) => {
                let entries = entries
                    .iter()
                    .map(|(key, value)| (key.as_str(), RedactingDeserializer(value)));
                visitor.visit_map(MapDeserializer::new(entries))
            }
        }
    }

    /// Accepts a scalar or a table as a one-element list.
    fn deserialize_seq<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, ValueError> {
        let items = match self.0 {
            Value::Array(items) => items,
            single => std::slice::from_ref(single),
        };
        visitor.visit_seq(SeqDeserializer::new(
            items.iter().map(RedactingDeserializer),
        ))
    }

    fn deserialize_option<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, ValueError> {
        match self.0 {
            Value::Null => visitor.visit_none(),
            _ => visitor.visit_some(self),
        }
    }

    /// Rejects an array, from which a derived implementation would fill the fields by position.
    fn deserialize_struct<V: Visitor<'a>>(
        self,
        _: &'static str,
        _: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, ValueError> {
        match self.0 {
            Value::Array(_) => Err(ValueError::invalid_type(Unexpected::Seq, &visitor)),
            _ => self.deserialize_any(visitor),
        }
    }

    fn deserialize_enum<V: Visitor<'a>>(
        self,
        _: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, ValueError> {
        match self.0 {
            Value::String(name) => {
                visitor.visit_enum(name.trim().to_lowercase().into_deserializer())
            }
            _ => Err(ValueError::unknown_variant("", variants)),
        }
    }

    serde::forward_to_deserialize_any! {
        <W: Visitor<'a>>
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf unit unit_struct
        newtype_struct tuple tuple_struct map identifier ignored_any
    }
}
