//! Parses the JSON of a token source, with errors that quote no value.

use std::time::{Duration, SystemTime};

use anyhow::anyhow;
use serde::Deserialize;
use serde::de::DeserializeOwned;

/// Prevents overflow when a lifetime is added to the current time.
pub const MAX_LIFETIME: Duration = Duration::from_secs(366 * 24 * 60 * 60);

/// A JSON value that is a number of seconds or a timestamp.
#[derive(Deserialize)]
#[serde(untagged)]
pub enum NumberOrString {
    Number(f64),
    String(String),
}

impl NumberOrString {
    /// Also accepts a number in a JSON string, which some servers send.
    fn as_seconds(&self) -> Option<Duration> {
        let seconds = match self {
            Self::Number(number) => *number,
            Self::String(text) => text.trim().parse().ok()?,
        };
        Duration::try_from_secs_f64(seconds.max(0.0)).ok()
    }

    /// Returns the value as a duration of at most [`MAX_LIFETIME`].
    pub fn as_lifetime(&self) -> Option<Duration> {
        Some(self.as_seconds()?.min(MAX_LIFETIME))
    }

    /// Returns the value as a time: RFC 3339, or seconds since the Unix epoch.
    pub fn as_time(&self) -> Option<SystemTime> {
        match (self.as_seconds(), self) {
            (Some(seconds), _) => SystemTime::UNIX_EPOCH.checked_add(seconds),
            (None, Self::String(text)) => parse_rfc3339(text),
            (None, Self::Number(_)) => None,
        }
    }
}

/// Parses an RFC 3339 timestamp. `humantime` accepts only UTC, so the offset is applied here.
fn parse_rfc3339(text: &str) -> Option<SystemTime> {
    if let Ok(time) = humantime::parse_rfc3339(text) {
        return Some(time);
    }
    let (local, offset) = text.rsplit_once(['+', '-'])?;
    let (hours, minutes) = offset.split_once(':')?;
    let offset = humantime::parse_duration(&format!("{hours}h {minutes}m")).ok()?;
    let as_if_utc = humantime::parse_rfc3339_weak(local).ok()?;
    if text.contains('+') {
        as_if_utc.checked_sub(offset)
    } else {
        as_if_utc.checked_add(offset)
    }
}

/// Deserializes `json`. Serde's messages quote values, so errors name only the field.
pub fn parse_json<T: DeserializeOwned>(json: &[u8]) -> anyhow::Result<T> {
    let json = json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json);
    let mut input = serde_json::Deserializer::from_slice(json);
    serde_path_to_error::deserialize(&mut input).map_err(|error| {
        if error.inner().is_data() && error.path().iter().len() > 0 {
            anyhow!("`{}` in the response has the wrong type", error.path())
        } else {
            anyhow!("the response is not a JSON object with the expected fields")
        }
    })
}
