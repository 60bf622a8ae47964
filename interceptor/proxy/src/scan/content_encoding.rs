//! The content encodings that the scanner can decode, and the headers that name them.

use std::io::Write;

use flate2::write::{GzEncoder, ZlibEncoder};
use http::header::{ACCEPT_ENCODING, CONTENT_ENCODING, TRANSFER_ENCODING};
use http::{HeaderMap, HeaderName, HeaderValue};

const ACCEPT_ENCODING_HEADERS: [HeaderName; 3] = [
    ACCEPT_ENCODING,
    HeaderName::from_static("grpc-accept-encoding"),
    HeaderName::from_static("connect-accept-encoding"),
];

/// A supported compression format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Compression {
    Gzip,
    Deflate,
    Brotli,
    Zstd,
}

impl Compression {
    fn from_name(name: &[u8]) -> Option<Self> {
        let names = [
            ("gzip", Self::Gzip),
            ("deflate", Self::Deflate),
            ("br", Self::Brotli),
            ("zstd", Self::Zstd),
            ("x-gzip", Self::Gzip),
        ];
        let has_name = |(known, _): &(&str, Self)| name.eq_ignore_ascii_case(known.as_bytes());
        let (_, compression) = names.into_iter().find(has_name)?;
        Some(compression)
    }

    /// Returns whether a body may consist of several complete streams.
    pub(super) fn allows_concatenation(self) -> bool {
        matches!(self, Self::Gzip | Self::Zstd)
    }
}

/// A supported value of `Content-Encoding`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ContentEncoding {
    Identity,
    Single(Compression),
    /// `inner` was applied first. It is not zstd, whose block boundaries the scan needs as offsets
    /// in the body.
    Stacked {
        inner: Compression,
        outer: Compression,
    },
}

/// The reason that the body which some headers describe can't be decoded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum UnsupportedEncoding {
    #[error("unsupported content encoding; use gzip, deflate, br, zstd or identity")]
    Unknown,
    #[error("unsupported content encoding; at most two can be stacked, and zstd only as the last")]
    Stack,
    #[error("unsupported content encoding of a body of gRPC messages; compress each message")]
    Envelopes,
    #[error("it is a range of compressed data that doesn't start at byte 0")]
    Range,
    #[error("unsupported transfer encoding; use only chunked")]
    Transfer,
}

/// A stream's compression or framing is invalid.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct DecodeError(pub(super) &'static str);

impl ContentEncoding {
    pub const GZIP: Self = Self::Single(Compression::Gzip);
    pub const DEFLATE: Self = Self::Single(Compression::Deflate);

    /// Returns the body encoding that `headers` specify. Fails for any transfer coding except
    /// `chunked`.
    pub fn from_headers(headers: &HeaderMap) -> Result<Self, UnsupportedEncoding> {
        if !split_header_values(headers, &TRANSFER_ENCODING)
            .all(|name| name.eq_ignore_ascii_case(b"chunked"))
        {
            return Err(UnsupportedEncoding::Transfer);
        }
        Self::from_header(headers, &CONTENT_ENCODING)
    }

    /// Returns the encoding in the header `field`.
    pub(super) fn from_header(
        headers: &HeaderMap,
        field: &HeaderName,
    ) -> Result<Self, UnsupportedEncoding> {
        let mut names = split_header_values(headers, field).filter(|name| !is_identity(name));
        names.try_fold(Self::Identity, |previous, name| {
            let outer = Compression::from_name(name).ok_or(UnsupportedEncoding::Unknown)?;
            match previous {
                Self::Identity => Ok(Self::Single(outer)),
                Self::Single(Compression::Zstd) | Self::Stacked { .. } => {
                    Err(UnsupportedEncoding::Stack)
                }
                Self::Single(inner) => Ok(Self::Stacked { inner, outer }),
            }
        })
    }

    /// Encodes `decoded` with compression level 0. It may contain a secret next to text from the
    /// sandbox, and the compressed length would leak what they have in common. Returns `None`
    /// unless this is gzip or deflate, which have such a level.
    pub fn encode(self, decoded: &[u8]) -> Option<Vec<u8>> {
        let level = flate2::Compression::none();
        let encoded = match self {
            Self::GZIP => {
                let mut encoder = GzEncoder::new(Vec::new(), level);
                encoder.write_all(decoded).and_then(|()| encoder.finish())
            }
            Self::DEFLATE => {
                let mut encoder = ZlibEncoder::new(Vec::new(), level);
                encoder.write_all(decoded).and_then(|()| encoder.finish())
            }
            _ => return None,
        };
        Some(encoded.expect("writing to memory can't fail"))
    }

    /// Removes the unsupported encodings from `Accept-Encoding` and its gRPC and Connect
    /// equivalents. It removes `br` too, because a server may use a larger window than is decoded.
    pub fn filter_accept_encoding(headers: &mut HeaderMap) {
        let is_supported = |element: &&[u8]| {
            let name = element
                .split(|&byte| byte == b';')
                .next()
                .unwrap_or_default();
            let name = name.trim_ascii();
            is_identity(name)
                || Compression::from_name(name).is_some_and(|it| it != Compression::Brotli)
        };
        for field in &ACCEPT_ENCODING_HEADERS {
            if split_header_values(headers, field).all(|element| is_supported(&element)) {
                continue;
            }
            let supported: Vec<_> = split_header_values(headers, field)
                .filter(is_supported)
                .collect();
            let filtered = HeaderValue::from_bytes(&supported.join(&b", "[..])).ok();
            let filtered = filtered.filter(|value| !value.is_empty());
            headers.insert(
                field,
                filtered.unwrap_or(HeaderValue::from_static("identity")),
            );
        }
    }
}

fn is_identity(name: &[u8]) -> bool {
    name.eq_ignore_ascii_case(b"identity")
}

/// Returns the elements of the comma-separated header `field`.
fn split_header_values<'a>(
    headers: &'a HeaderMap,
    field: &HeaderName,
) -> impl Iterator<Item = &'a [u8]> {
    let values = headers.get_all(field).into_iter();
    values
        .flat_map(|value| value.as_bytes().split(|&byte| byte == b','))
        .map(<[u8]>::trim_ascii)
        .filter(|member| !member.is_empty())
}
