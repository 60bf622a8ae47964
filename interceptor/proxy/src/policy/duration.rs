//! Durations in a policy.

use std::borrow::Cow;
use std::fmt;
use std::time::Duration;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::{self, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Prevents overflow when a deadline is computed from a duration.
const MAX_DURATION: Duration = Duration::from_secs(366 * 24 * 60 * 60);

/// `"30s"`, `"5m"` or a whole number of seconds. Never zero, and at most a year.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Period(pub Duration);

impl Period {
    fn validate<E: de::Error>(duration: Option<Duration>) -> Result<Self, E> {
        duration
            .filter(|duration| !duration.is_zero() && *duration <= MAX_DURATION)
            .map(Self)
            .ok_or_else(|| {
                E::custom(
                    r#"expected a duration above zero and at most 1 year, such as "30s" or "5m""#,
                )
            })
    }
}

impl<'de> Deserialize<'de> for Period {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct DurationVisitor;

        impl Visitor<'_> for DurationVisitor {
            type Value = Period;

            fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                formatter.write_str(r#"a duration such as "30s" or "5m", or whole seconds"#)
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Period, E> {
                Period::validate(humantime::parse_duration(text.trim()).ok())
            }

            fn visit_u64<E: de::Error>(self, seconds: u64) -> Result<Period, E> {
                Period::validate(Some(Duration::from_secs(seconds)))
            }

            fn visit_i64<E: de::Error>(self, seconds: i64) -> Result<Period, E> {
                Period::validate(seconds.try_into().ok().map(Duration::from_secs))
            }
        }

        deserializer.deserialize_any(DurationVisitor)
    }
}

impl Serialize for Period {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&humantime::format_duration(self.0))
    }
}

impl JsonSchema for Period {
    fn schema_name() -> Cow<'static, str> {
        "Period".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "description": "A duration such as \"30s\" or \"5m\", or whole seconds.",
            "type": ["string", "integer"],
            "minimum": 1,
        })
    }
}
