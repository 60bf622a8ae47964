//! The types and checks from which every service builds its authorization. No I/O and no clock.
//!
//! A service returns a [`Permit`]. Only [`apply_permit`] and [`sign_request`] write a
//! [`Secret`] into a request.

pub(crate) mod cookie;
mod git_push;
mod handle;
pub mod head;
mod inject;
mod inspector;
pub(crate) mod json_object;
pub(crate) mod method_override;
pub(crate) mod override_header;
mod permit;
mod placeholders;
mod postgres_login;
pub(crate) mod query;
mod secret;
pub mod sigv4;

pub use git_push::PushInspector;
pub use handle::{HandleIssuer, HandleKey, HandleKind, IssuedSecret};
pub use inject::{apply_permit, sign_request};
pub use inspector::{BodyInspector, refuse_undecodable_body};
pub use method_override::OverrideScanner;
pub(crate) use permit::PushRule;
pub use permit::{BodyHandling, BodyLimit, Injection, InjectionTarget, Overrides, Permit, Scope};
pub use placeholders::PlaceholderScanner;
pub(crate) use postgres_login::PostgresLogin;
pub use secret::{Secret, SecretRef, Secrets};
