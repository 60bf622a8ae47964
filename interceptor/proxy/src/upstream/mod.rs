//! One sandbox's pool of connections to its upstreams.
//!
//! Invariants:
//! - A pool belongs to one sandbox. No connection carries the requests of two sandboxes.
//! - A connection carries only requests whose [`PoolKey`] equals the key that it was opened for.
//! - Each worker has its own shard of the pool. A shard's mutex is never held across an `await`.
//! - A connection's tasks run until its last [`ConnectionLease`] is dropped. Removing a connection
//!   from the pool therefore never interrupts a response.
//! - A sandbox's connections, idle or not, have one quota. A dial at its limit closes an idle one.
//! - A request is retried only if the upstream cannot have processed it: it was never written, its
//!   stream id is above the last stream id of a GOAWAY, or it got REFUSED_STREAM.
//! - A server may close an idle HTTP/1 connection while a request is in transit, and whether it
//!   processed the request is then unknown. So an HTTP/1 request uses a new connection, or the one
//!   that its client connection used last, where the client has the same race without a proxy.
//! - A request body that ended with an error is never replayed.

mod body;
mod buffered_body;
mod connection;
mod failure;
mod http_version;
mod key;
mod lease;
mod ping_timer;
mod pool;
mod recording;
mod replay;
mod send;
mod shard;
mod shared_dial;
mod status;
mod transport;

pub use body::UpstreamBody;
pub use buffered_body::{BoxError, BufferedBody};
pub use failure::create_connection_refusal;
pub use key::PoolKey;
pub use lease::ConnectionLease;
pub use pool::Pool;
pub use send::Caller;
