//! Types that every other module may use. It imports none of them.

pub mod async_fd;
pub mod aws_keys;
pub mod aws_response;
pub mod buffer_sizes;
pub(crate) mod case;
pub mod cipher;
pub mod heap;
pub mod host;
pub mod http_call;
pub mod json_rewriter;
pub mod json_stream;
pub mod mapping;
pub mod media_type;
pub mod origin;
pub(crate) mod parameter;
pub mod path;
pub mod quota;
pub mod rate_limiter;
pub mod refusal;
pub mod scheduler;
pub mod stream;
pub(crate) mod tls_provider;
pub mod unique_keys;
pub mod value;
