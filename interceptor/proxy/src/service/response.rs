//! The interface through which a service reads and rewrites a response. No I/O.

use http::response::Parts;
use serde::{Deserialize, Serialize};

use super::aws::AwsResponseHandler;
use super::seal::SealHandler;
use super::snowflake::{self, ResultHandler, SessionReplyHandler};
use crate::authz::IssuedSecret;
use crate::base::refusal::Refusal;

/// Something that the proxy has read in a response, and that the supervisor must store.
#[derive(Serialize, Deserialize)]
pub enum ServiceEvent {
    Snowflake(snowflake::Event),
}

/// Reads one response before the sandbox does, and writes the body that the sandbox gets.
pub struct ResponseHandler(pub(super) HandlerKind);

pub(super) enum HandlerKind {
    Aws(Box<AwsResponseHandler>),
    Seal(Box<SealHandler>),
    SnowflakeSession(SessionReplyHandler),
    SnowflakeResult(Box<ResultHandler>),
}

/// What a [`ResponseHandler`] has produced. The caller empties it.
#[derive(Default)]
pub struct HandlerOutput {
    /// The next bytes of the body, with no content encoding.
    pub body: Vec<u8>,
    /// Must be stored before `body` is sent.
    pub event: Option<ServiceEvent>,
    /// The secrets that have been replaced with handles.
    pub secrets: Vec<IssuedSecret>,
}

impl ResponseHandler {
    /// Reads and may edit the response's `head`. Returns whether the body must be read too.
    pub fn process_head(
        &mut self,
        head: &mut Parts,
        output: &mut HandlerOutput,
    ) -> Result<bool, Refusal> {
        match &mut self.0 {
            HandlerKind::Aws(handler) => return Ok(handler.set_status(head.status)),
            HandlerKind::Seal(handler) => return handler.process_head(head, &mut output.secrets),
            HandlerKind::SnowflakeSession(handler) => handler.set_status(head.status),
            HandlerKind::SnowflakeResult(handler) => handler.set_status(head.status),
        }
        Ok(true)
    }

    /// Reads the next `decoded` bytes of the body.
    pub fn process_chunk(
        &mut self,
        decoded: &[u8],
        output: &mut HandlerOutput,
    ) -> Result<(), Refusal> {
        match &mut self.0 {
            HandlerKind::Aws(handler) => handler.process_chunk(decoded, &mut output.body),
            HandlerKind::Seal(handler) => {
                handler.process_chunk(decoded, &mut output.body, &mut output.secrets)
            }
            HandlerKind::SnowflakeSession(handler) => handler.process_chunk(decoded),
            HandlerKind::SnowflakeResult(handler) => {
                let event =
                    handler.process_chunk(decoded, &mut output.body, &mut output.secrets)?;
                output.event = event.map(ServiceEvent::Snowflake);
                Ok(())
            }
        }
    }

    /// Handles the end of the body. Fails if that is inside a value that must be checked.
    pub fn finish(&mut self, output: &mut HandlerOutput) -> Result<(), Refusal> {
        match &mut self.0 {
            HandlerKind::Aws(handler) => handler.finish(&mut output.body, &mut output.secrets),
            HandlerKind::Seal(handler) => handler.finish(&mut output.body, &mut output.secrets),
            HandlerKind::SnowflakeSession(handler) => {
                let event = handler.finish(&mut output.body, &mut output.secrets)?;
                output.event = event.map(ServiceEvent::Snowflake);
                Ok(())
            }
            HandlerKind::SnowflakeResult(handler) => handler.finish(),
        }
    }

    /// Returns whether the response head may be sent before the rest of the body has been read.
    pub fn can_stream(&self) -> bool {
        match &self.0 {
            HandlerKind::Aws(_) | HandlerKind::Seal(_) => true,
            HandlerKind::SnowflakeSession(_) => false,
            HandlerKind::SnowflakeResult(handler) => handler.can_stream(),
        }
    }

    /// Returns how many bytes have been read, and are not in the output yet.
    pub fn buffered_bytes(&self) -> usize {
        match &self.0 {
            HandlerKind::Aws(handler) => handler.buffered_bytes(),
            HandlerKind::Seal(handler) => handler.buffered_bytes(),
            HandlerKind::SnowflakeSession(handler) => handler.buffered_bytes(),
            HandlerKind::SnowflakeResult(handler) => handler.buffered_bytes(),
        }
    }
}
