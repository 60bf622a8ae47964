//! Buffer and window sizes. Together with a sandbox's limits, they bound its memory.
//! Also the timeouts that detect a silent HTTP/2 upstream.

use std::time::Duration;

/// The maximum bytes that HTTP/1 buffers in each direction of a connection.
pub const HTTP1_BUFFER_BYTES: usize = 128 * 1024;
/// The maximum bytes that one system call reads during a bulk transfer.
pub const READAHEAD_BYTES: usize = 128 * 1024;
/// The maximum bytes of input that are processed between two checks of the time slice.
pub const STEP_BYTES: usize = 16 * 1024;
/// The maximum size of an upstream response's headers.
pub const MAX_RESPONSE_HEADER_BYTES: u32 = 128 * 1024;
/// The maximum number of headers in an HTTP/1 message. hyper reserves 64 bytes for each, whenever
/// it parses a head.
pub const MAX_HTTP1_HEADER_COUNT: usize = 2000;

/// Bodies up to this size are limited only by the stream count. Small requests therefore update no
/// shared counter, and still succeed when the memory quota is exhausted.
pub const UNACCOUNTED_BODY_BYTES: usize = 64 * 1024;

/// Likewise, this many requests in flight can have a narrow HTTP/2 window that is not counted.
pub const UNACCOUNTED_STREAMS: usize = 8;

/// The maximum bytes that HTTP/2 queues for a stream with a slow reader.
pub const STREAM_SEND_BUFFER_BYTES: usize = 64 * 1024;
/// The HTTP/2 stream window toward the sandbox. The round trip takes microseconds, so a small
/// window does not limit throughput.
pub const SANDBOX_STREAM_WINDOW: u32 = 256 * 1024;
/// The HTTP/2 stream window toward an upstream, if the quota of buffered bytes can cover it.
pub const WIDE_UPSTREAM_WINDOW: u32 = 2 * 1024 * 1024;
/// The HTTP/2 stream window toward an upstream otherwise.
pub const NARROW_UPSTREAM_WINDOW: u32 = 64 * 1024;
/// The maximum number of concurrent streams on one upstream HTTP/2 connection.
pub const MAX_STREAMS_PER_CONNECTION: usize = 100;
/// How much of a streamed request body is kept for a retry, until the HTTP/2 response begins. A
/// refused stream gets no WINDOW_UPDATE, so this covers the default window and the frames after it.
pub const REPLAY_BUFFER_BYTES: usize = 128 * 1024;

/// An HTTP/2 server that sends nothing for this long after a request gets a PING.
pub const PING_AFTER: Duration = Duration::from_secs(1);
/// After this long, new requests use another connection, until the server sends something.
pub const UNRESPONSIVE_AFTER: Duration = Duration::from_secs(2);
/// How long after the PING the connection is closed, which fails the requests on it.
pub const PING_TIMEOUT: Duration = Duration::from_secs(10);
