//! The events that the engine passes to the audit log.

use std::collections::BTreeMap;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::{IntoStaticStr, VariantArray};

use crate::base::refusal::Refusal;

/// The fields that identify a sandbox in each audit line.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct SandboxIdentity {
    pub id: String,
    pub subject: Option<String>,
    #[serde(default)]
    pub labels: BTreeMap<String, String>,
}

/// The type of traffic that an event describes.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Hash,
    Serialize,
    Deserialize,
    IntoStaticStr,
    VariantArray,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum EventKind {
    /// An HTTP request.
    #[default]
    Request,
    /// A DNS query.
    Lookup,
    /// A connection or packet, outside any HTTP request.
    Connection,
}

impl EventKind {
    /// Every variant, in declaration order.
    pub const ALL: [Self; Self::VARIANTS.len()] = *Self::VARIANTS.first_chunk().unwrap();

    /// Returns the serialized name.
    pub fn as_str(self) -> &'static str {
        self.into()
    }
}

/// Whether traffic was sent with a credential, sent without one, or refused.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Hash,
    Serialize,
    Deserialize,
    IntoStaticStr,
    VariantArray,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Decision {
    Injected,
    Forwarded,
    #[default]
    Rejected,
}

impl Decision {
    /// Every variant, in declaration order.
    pub const ALL: [Self; Self::VARIANTS.len()] = *Self::VARIANTS.first_chunk().unwrap();

    /// Returns the serialized name.
    pub fn as_str(self) -> &'static str {
        self.into()
    }
}

/// A change of a sandbox's access, made by the operator or by a credential's source.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum LifecycleEvent {
    Attached,
    Updated,
    Detached,
    Revoked,
    Bound,
    Renewed,
}

impl LifecycleEvent {
    /// Returns the value of the log's `event` field.
    pub fn as_str(self) -> &'static str {
        self.into()
    }
}

/// One request, lookup or connection. Its strings may come from the sandbox, and have any length
/// and content.
#[derive(Clone, Copy, Debug, Default)]
pub struct Event<'a> {
    pub kind: EventKind,
    pub service: Option<&'a str>,
    /// Every service whose credential the request carried, if there are several.
    pub services: &'a [String],
    pub host: &'a str,
    pub method: &'a str,
    pub path: &'a str,
    pub decision: Decision,
    pub refusal: Option<&'a Refusal>,
    /// The labels of the fields in which a credential was injected, separated by commas.
    pub injected_at: Option<&'a str>,
    pub status: Option<u16>,
    pub duration: Duration,
    pub request_bytes: u64,
    pub response_bytes: u64,
}
