//! The times in a JWT, and the difference between this host's clock and a server's.

use std::time::{Duration, SystemTime};

use bytes::Bytes;
use http::Response;
use http::header::DATE;

/// Subtracted from `iat`, so that a server whose clock is slightly behind accepts the JWT.
pub const ISSUE_TIME_MARGIN_SECONDS: u64 = 60;

/// Returns `time` in seconds since the Unix epoch.
pub fn to_unix_seconds(time: SystemTime) -> u64 {
    (time.duration_since(SystemTime::UNIX_EPOCH)).map_or(0, |elapsed| elapsed.as_secs())
}

/// Returns the time in the `Date` header of `response`.
pub fn parse_server_time(response: &Response<Bytes>) -> Option<SystemTime> {
    httpdate::parse_http_date(response.headers().get(DATE)?.to_str().ok()?).ok()
}

/// Returns the error for a JWT whose `iat` or `exp` was rejected in `response`.
pub fn create_clock_error(response: &Response<Bytes>) -> anyhow::Error {
    let now = to_unix_seconds(SystemTime::now());
    let skew = match parse_server_time(response).map(to_unix_seconds) {
        Some(server_time) => format!(
            "is {} {} the server's",
            humantime::format_duration(Duration::from_secs(now.abs_diff(server_time))),
            if now > server_time {
                "ahead of"
            } else {
                "behind"
            },
        ),
        None => "differs from the server's".to_owned(),
    };
    anyhow::anyhow!(
        "the server rejected the times in the JWT, and this host's clock {skew}: synchronize it"
    )
}
