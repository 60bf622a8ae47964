//! Everything that is particular to AWS, except its policy keys, its signatures and its kit files.
//!
//! `authorize` decides requests, with the rules of `s3` and `actions`. `signed_request` turns a
//! signature by the placeholder or a handle into an injection, for Snowflake's stages too.

mod actions;
mod authorize;
mod refusal;
mod response;
mod s3;
mod signed_request;

pub(crate) use authorize::Aws;
pub(super) use authorize::{MISUSE_ADVICE, authorize_request};
pub(super) use refusal::render_refusal;
pub(super) use response::AwsResponseHandler;
pub(super) use s3::list_buckets;
pub(super) use signed_request::{SESSION_TOKEN_PLACEHOLDER, SignedRequest};
