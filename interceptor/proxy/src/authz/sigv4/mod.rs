//! AWS Signature Version 4: verifies the sandbox's signature, and signs with the real keys.
//!
//! The sandbox's access key ID and secret access key are both its placeholder, or both one handle.

mod canonical;
mod chunked;
mod client_signature;
mod signer;
mod signing;

pub(super) use canonical::encode_hex;
pub use canonical::hash_payload;
pub use chunked::ChunkedPayload;
pub use client_signature::{ClientSignature, is_signature_parameter};
pub use signer::{SigningInput, compute_headers};
pub use signing::Signing;
