//! Encodes certificates in the file formats of TLS clients' trust stores. It does no I/O.

mod certificate;
pub mod jks;
pub mod nss;
mod sqlite;
#[cfg(test)]
mod tests;

pub use certificate::{CaCertificate, encode_pem};
