//! Parses the packets that open a connection. They have a length and no type byte.

use bytes::Bytes;

use super::parameters::check_parameter;
use crate::base::refusal::{Reason, Refusal};

/// PostgreSQL's own limit on a start-up packet.
pub const MAX_STARTUP_BYTES: usize = 10_000;
/// Starts the name of a protocol extension.
const EXTENSION_PREFIX: &[u8] = b"_pq_.";

/// The first packet of a connection, or the first after encryption was negotiated.
#[derive(Debug)]
pub enum StartupPacket {
    TlsRequest,
    GssRequest,
    Cancel(CancelKey),
    Session(Startup),
}

/// Identifies a session in a cancel request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CancelKey {
    pub process_id: i32,
    pub secret: i32,
}

/// A `StartupMessage` of protocol version 3. It names its user once, and its database at most once.
#[derive(Debug)]
pub struct Startup {
    minor_version: u16,
    /// Pairs of NUL-terminated names and values.
    raw: Bytes,
}

impl CancelKey {
    /// Returns the key in `bytes`, if they have the length of protocol version 3.0.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let (process_id, secret) = bytes.split_first_chunk()?;
        Some(Self {
            process_id: i32::from_be_bytes(*process_id),
            secret: i32::from_be_bytes(secret.try_into().ok()?),
        })
    }
}

impl StartupPacket {
    /// Parses `body`, which follows the packet's length.
    pub fn parse(body: Bytes) -> Result<Self, Refusal> {
        let Some((&[a, b, c, d], rest)) = body.split_first_chunk() else {
            return Err(refuse_packet("has no protocol version"));
        };
        match (u16::from_be_bytes([a, b]), u16::from_be_bytes([c, d])) {
            (1234, 5679) if rest.is_empty() => Ok(Self::TlsRequest),
            (1234, 5680) if rest.is_empty() => Ok(Self::GssRequest),
            (1234, 5678) => (CancelKey::parse(rest).map(Self::Cancel))
                .ok_or_else(|| refuse_packet("has a cancel key that is not 4 bytes long")),
            (3, minor_version) => Startup::parse(minor_version, body.slice(4..)).map(Self::Session),
            (major, minor) => Err(refuse_packet(&format!(
                "has the protocol version {major}.{minor}, and only 3 is supported"
            ))),
        }
    }
}

impl Startup {
    fn parse(minor_version: u16, mut raw: Bytes) -> Result<Self, Refusal> {
        if !raw.ends_with(b"\0\0") || memchr::memchr_iter(0, &raw).count().is_multiple_of(2) {
            return Err(refuse_packet("is not a list of names and values"));
        }
        raw.truncate(raw.len() - 1);
        let startup = Self { minor_version, raw };
        let count = |name: &[u8]| (startup.list_parameters().filter(|it| it.0 == name)).count();
        if count(b"") > 0 {
            return Err(refuse_packet("has a parameter with no name"));
        }
        if count(b"user") != 1 || count(b"database") > 1 || count(b"options") > 1 {
            return Err(refuse_packet(
                "must have `user` once, and `database` and `options` at most once",
            ));
        }
        Ok(startup)
    }

    fn list_parameters(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        let mut strings = self.raw.split(|byte| *byte == 0);
        std::iter::from_fn(move || strings.next().zip(strings.next()))
    }

    fn find_value(&self, name: &[u8]) -> &[u8] {
        let mut parameters = self.list_parameters();
        (parameters.find(|it| it.0 == name)).map_or(&[], |(_, value)| value)
    }

    /// Returns all names and values.
    pub(crate) fn raw(&self) -> &[u8] {
        &self.raw
    }

    /// Returns the user that the client asks for.
    pub fn user(&self) -> &[u8] {
        self.find_value(b"user")
    }

    /// Returns the database that the client asks for. The default is its user's name.
    pub fn database(&self) -> &[u8] {
        match self.find_value(b"database") {
            [] => self.user(),
            database => database,
        }
    }

    /// Returns the parameters that configure the session: all except the login and extensions.
    pub fn list_settings(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        self.list_parameters().filter(|(name, _)| {
            !matches!(*name, b"user" | b"database") && !name.starts_with(EXTENSION_PREFIX)
        })
    }

    /// Refuses a setting that could select another server, user or database.
    pub fn check_settings(&self) -> Result<(), Refusal> {
        (self.list_settings()).try_for_each(|(name, value)| check_parameter(name, value))
    }

    /// Returns the requested protocol extensions, if the client must be told that it gets version
    /// 3.0 with none of them.
    pub fn list_declined_extensions(&self) -> Option<Vec<&[u8]>> {
        let names = self.list_parameters().map(|(name, _)| name);
        let names = Vec::from_iter(names.filter(|name| name.starts_with(EXTENSION_PREFIX)));
        (self.minor_version > 0 || !names.is_empty()).then_some(names)
    }
}

fn refuse_packet(problem: &str) -> Refusal {
    Reason::MalformedRequest.with_message(format!("the start-up packet {problem}"))
}
