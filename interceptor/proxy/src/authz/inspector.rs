//! Checks a whole request body, in bounded steps, before any of the request is sent.

use aws_lc_rs::digest::{self, SHA256};
use bytes::Bytes;
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH};
use http::request::Parts;

use super::method_override::OverrideScanner;
use super::permit::{BodyHandling, BodyLimit, Permit};
use super::placeholders::{MAX_LOCATED_BYTES, PlaceholderScanner};
use super::sigv4::encode_hex;
use crate::base::refusal::{Reason, Refusal};
use crate::scan::{ContentEncoding, Framing, HoldBack, ScanError, ScanProgress, StreamScanner};

/// A body with a `Content-Length` up to this is buffered even if it could be streamed. A refused
/// request then sends nothing, and a permitted one is sent in one write.
const SMALL_BODY: BodyLimit = BodyLimit {
    setting: "buffered_bytes",
    bytes: 64 * 1024,
};

/// Decodes a body, enforces its size limit, and either scans it or collects it for parsing.
pub struct BodyInspector<'a> {
    placeholders: &'a PlaceholderScanner,
    misuse_advice: &'a str,
    limit: BodyLimit,
    is_compressed: bool,
    scanner: StreamScanner,
    override_scanner: Option<Box<OverrideScanner>>,
    encoded_bytes: usize,
    decoded_bytes: usize,
    /// The decoded body, if the service parses it.
    document: Option<Vec<u8>>,
    /// The digest of the body as it was sent, if an AWS signature covers that.
    payload_digest: Option<Box<digest::Context>>,
}

/// Returns the refusal for a request body that can't be decoded because of `cause`.
pub fn refuse_undecodable_body(cause: impl std::fmt::Display) -> Refusal {
    Reason::MalformedRequest.with_message(format!("the request body can't be read: {cause}"))
}

fn get_content_length(head: &Parts) -> Option<usize> {
    let value = head.headers.get(CONTENT_LENGTH)?;
    value.to_str().ok()?.parse().ok()
}

/// Returns whether the body is compressed neither as a whole nor, as in gRPC, for each message.
fn is_uncompressed(head: &Parts) -> bool {
    !head.headers.contains_key(CONTENT_ENCODING) && !Framing::is_enveloped(&head.headers)
}

impl<'a> BodyInspector<'a> {
    /// Returns the inspector for the body after `head`, or `None` if `permit` lets it stream.
    pub(crate) fn for_request(
        permit: &Permit,
        head: &Parts,
        placeholders: &'a PlaceholderScanner,
        misuse_advice: &'a str,
    ) -> Result<Option<Self>, Refusal> {
        let content_length = get_content_length(head);
        let is_small = content_length.is_some_and(|length| length <= SMALL_BODY.bytes);
        let (limit, document) = match permit.body {
            BodyHandling::Parse(limit) => (limit, Some(Vec::new())),
            BodyHandling::Buffer(limit) => (limit, None),
            _ if is_small && permit.scans_body && is_uncompressed(head) => (SMALL_BODY, None),
            BodyHandling::Stream | BodyHandling::StreamUndecoded => return Ok(None),
        };
        let encoding =
            ContentEncoding::from_headers(&head.headers).map_err(refuse_undecodable_body)?;
        let inspector = Self {
            placeholders,
            misuse_advice,
            limit,
            is_compressed: encoding != ContentEncoding::Identity,
            scanner: StreamScanner::new(Framing::body(encoding), HoldBack::DISABLED),
            override_scanner: OverrideScanner::for_body(permit, head)?,
            encoded_bytes: 0,
            decoded_bytes: 0,
            document,
            payload_digest: (permit.aws_signing.as_ref())
                .filter(|signing| signing.needs_payload_hash())
                .map(|_| Box::new(digest::Context::new(&SHA256))),
        };
        inspector.check_size(content_length.unwrap_or(0))?;
        Ok(Some(inspector))
    }

    /// Returns the memory that the body uses, both encoded and decoded.
    pub fn buffered_bytes(&self) -> usize {
        self.encoded_bytes + self.document_bytes()
    }

    /// Returns the size of the document that the service will parse.
    pub fn document_bytes(&self) -> usize {
        self.document.as_ref().map_or(0, Vec::len)
    }

    /// Returns how many bytes have been processed, both encoded and decoded.
    pub fn processed_bytes(&self) -> usize {
        self.encoded_bytes + self.decoded_bytes
    }

    /// Adds the next `chunk` of the body. Call [`Self::process_chunk`] next.
    pub fn push(&mut self, chunk: Bytes) {
        self.encoded_bytes += chunk.len();
        if let Some(digest) = &mut self.payload_digest {
            digest.update(&chunk);
        }
        self.scanner.push(chunk, false);
    }

    /// Processes a bounded part of the last chunk. Call it until it returns false.
    pub fn process_chunk(&mut self) -> Result<bool, Refusal> {
        let patterns = self
            .document
            .is_none()
            .then(|| &**self.placeholders.patterns());
        let mut override_result = Ok(());
        let progress = self.scanner.scan_and_observe(patterns, |decoded| {
            self.decoded_bytes += decoded.len();
            if let Some(document) = &mut self.document {
                document.extend_from_slice(decoded);
            }
            if let (Ok(()), Some(scanner)) = (&override_result, &mut self.override_scanner) {
                override_result = scanner.push(decoded);
            }
        });
        let progress = progress.map_err(|error| match error {
            ScanError::Match => self.placeholders.refuse_body(&[], self.misuse_advice),
            ScanError::Decode(cause) => refuse_undecodable_body(cause),
        })?;
        override_result?;
        self.check_size(self.encoded_bytes.max(self.decoded_bytes))?;
        // The caller buffers the body, so the scanner's copy is discarded.
        while progress == ScanProgress::Done && self.scanner.pop().is_some() {}
        Ok(progress == ScanProgress::Paused)
    }

    /// Adds the placeholder's JSON path to a `refusal` from [`Self::process_chunk`]. `chunks` are
    /// those read so far.
    pub fn add_json_path<'c>(
        &self,
        refusal: Refusal,
        chunks: impl Iterator<Item = &'c [u8]>,
    ) -> Refusal {
        if refusal.reason != Reason::PlaceholderMisuse || self.is_compressed {
            return refusal;
        }
        let prefix: Vec<u8> = chunks.flatten().copied().take(MAX_LOCATED_BYTES).collect();
        self.placeholders.refuse_body(&prefix, self.misuse_advice)
    }

    /// Returns the SHA-256 digest of the whole body in hex, if its signature needs that.
    pub(crate) fn take_payload_hash(&mut self) -> Option<String> {
        Some(encode_hex(self.payload_digest.take()?.finish().as_ref()))
    }

    /// Checks that the body is complete. Returns it decoded, if the service must parse it.
    pub(crate) fn finish(mut self) -> Result<Option<Vec<u8>>, Refusal> {
        if self.is_compressed {
            self.scanner.push(Bytes::new(), true);
            while self.process_chunk()? {}
        }
        Ok(self.document)
    }

    fn check_size(&self, size: usize) -> Result<(), Refusal> {
        match self.limit {
            BodyLimit { bytes, .. } if size <= bytes => Ok(()),
            BodyLimit { bytes: 0, .. } => {
                Err(Reason::RouteNotAllowed.with_message("this request may have no body"))
            }
            BodyLimit { setting, bytes } => Err(Refusal::size_limit_exceeded(
                "the request body is",
                setting,
                bytes,
            )),
        }
    }
}
