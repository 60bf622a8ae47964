//! The `[limits]` table.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::error::PolicyError;

const KIB: usize = 1024;
const MIB: usize = 1024 * KIB;

/// Resource limits for one sandbox. Sizes are in bytes, and durations have a unit, as in "30s".
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table, like [limits]")]
pub struct Limits {
    /// A request's line and headers.
    pub header_bytes: usize,
    /// A body that is parsed because a field of it is injected or pinned.
    pub parsed_body_bytes: usize,
    /// Any other body sent to the Snowflake account host.
    pub snowflake_body_bytes: usize,
    /// Open connections.
    pub connections: usize,
    /// Requests in flight.
    pub streams: usize,
    /// Bodies held in memory at one time.
    pub buffered_bytes: usize,
    /// Cached host certificates.
    pub leaves: usize,
    /// Open Snowflake sessions.
    pub sessions: usize,
    /// TLS handshakes.
    pub handshakes_per_second: u32,
    /// DNS queries.
    pub lookups_per_second: u32,
    /// Refusals beyond this rate are counted, but not logged one by one.
    pub logged_refusals_per_second: u32,
    /// For a handshake, and for a request's headers.
    #[serde(with = "period")]
    #[schemars(with = "super::Period")]
    pub header_timeout: Duration,
    /// For a request body that makes no progress.
    #[serde(with = "period")]
    #[schemars(with = "super::Period")]
    pub body_timeout: Duration,
    /// For a connection with no request, or a response that the client does not read.
    #[serde(with = "period")]
    #[schemars(with = "super::Period")]
    pub idle_timeout: Duration,
    /// How long the URL of a Snowflake result chunk remains allowed.
    #[serde(with = "period")]
    #[schemars(with = "super::Period")]
    pub result_url_lifetime: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            header_bytes: 64 * KIB,
            parsed_body_bytes: MIB,
            snowflake_body_bytes: 32 * MIB,
            connections: 512,
            streams: 512,
            buffered_bytes: 128 * MIB,
            leaves: 128,
            sessions: 256,
            handshakes_per_second: 1000,
            lookups_per_second: 1000,
            logged_refusals_per_second: 100,
            header_timeout: Duration::from_secs(30),
            body_timeout: Duration::from_secs(60),
            idle_timeout: Duration::from_mins(5),
            result_url_lifetime: Duration::from_hours(6),
        }
    }
}

impl Limits {
    /// Returns `self` if every limit is within its range.
    pub(super) fn validate(self) -> Result<Self, PolicyError> {
        const MAX_VALUE: usize = i32::MAX as usize;
        // hyper's read buffer can't be smaller than 8 KiB.
        let ranges = [
            ("header_bytes", self.header_bytes, 8 * KIB),
            ("parsed_body_bytes", self.parsed_body_bytes, 1),
            ("snowflake_body_bytes", self.snowflake_body_bytes, 1),
            ("connections", self.connections, 1),
            ("streams", self.streams, 1),
            ("buffered_bytes", self.buffered_bytes, 1),
            ("leaves", self.leaves, 1),
            ("sessions", self.sessions, 1),
        ];
        let rates = [
            ("handshakes_per_second", self.handshakes_per_second),
            ("lookups_per_second", self.lookups_per_second),
            (
                "logged_refusals_per_second",
                self.logged_refusals_per_second,
            ),
        ];
        let rates = rates.map(|(key, rate)| (key, rate as usize, 1));
        for (key, value, min_value) in ranges.into_iter().chain(rates) {
            if !(min_value..=MAX_VALUE).contains(&value) {
                let message = format!("expected a number from {min_value} to {MAX_VALUE}");
                return Err(PolicyError::at_key(key, message));
            }
        }
        Ok(self)
    }
}

mod period {
    use std::time::Duration;

    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    use crate::policy::Period;

    pub fn serialize<S: Serializer>(duration: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
        Period(*duration).serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<Duration, D::Error> {
        Period::deserialize(input).map(|period| period.0)
    }
}
