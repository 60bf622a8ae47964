//! Reads the response to a query as it arrives: collects its result URLs, checks its stage, and
//! replaces the stage's credentials with handles.

use std::mem::take;
use std::sync::Arc;
use std::time::SystemTime;

use http::StatusCode;

use super::account::Snowflake;
use super::authorize::RequestKind;
use super::messages::{Change, Event};
use super::result_parser::{ResultItem, ResultParser};
use super::result_urls::ResultUrls;
use super::stage::StageInfo;
use crate::authz::{IssuedSecret, query};
use crate::base::refusal::Refusal;

/// Bounds the URLs that one response holds before it reports them.
const MAX_UNREPORTED_URLS: usize = 1024;

/// Turns the response to a query into [`Event`]s, in constant memory.
pub(crate) struct ResultHandler {
    snowflake: Arc<Snowflake>,
    parser: ResultParser,
    unreported_urls: ResultUrls,
    format: BodyFormat,
}

#[derive(PartialEq)]
enum BodyFormat {
    Json,
    /// The status is an error, and the body has had only white space so far.
    Unknown,
    /// An error page from a load balancer.
    Text,
}

impl ResultHandler {
    /// Returns the handler, or `None` unless `kind` is a query.
    pub fn for_request(snowflake: &Arc<Snowflake>, kind: &RequestKind) -> Option<Self> {
        matches!(kind, RequestKind::Query).then(|| Self {
            snowflake: snowflake.clone(),
            parser: ResultParser::default(),
            unreported_urls: ResultUrls::default(),
            format: BodyFormat::Json,
        })
    }

    /// Sets the status of the response.
    pub fn set_status(&mut self, status: StatusCode) {
        if !status.is_success() {
            self.format = BodyFormat::Unknown;
        }
    }

    /// Parses the next `decoded` bytes, writes them to `output`, and adds a stage's credentials to
    /// `issued`. The URLs are reported before the sandbox has their whole list, so that they are
    /// authorized at once, and survive a restart.
    pub fn process_chunk(
        &mut self,
        decoded: &[u8],
        output: &mut Vec<u8>,
        issued: &mut Vec<IssuedSecret>,
    ) -> Result<Option<Event>, Refusal> {
        if self.format == BodyFormat::Unknown {
            self.format = match decoded.trim_ascii_start().first() {
                None => BodyFormat::Unknown,
                Some(b'{') => BodyFormat::Json,
                Some(_) => BodyFormat::Text,
            };
        }
        if self.format == BodyFormat::Text {
            output.extend_from_slice(decoded);
            return Ok(None);
        }
        let snowflake = &self.snowflake;
        let lifetime = snowflake.context.policy.limits.result_url_lifetime;
        let mut has_list_ended = false;
        self.parser.push(decoded, output, |item, edits| {
            match item {
                ResultItem::Chunk(endpoint, url) => {
                    let (target, now) = (query::get_path_and_query(&url), SystemTime::now());
                    self.unreported_urls
                        .insert(endpoint, target, now + lifetime);
                }
                ResultItem::ChunksEnd => has_list_ended = true,
                ResultItem::Stage(stage, credentials) => {
                    snowflake.check_stage(&stage)?;
                    snowflake.seal_stage_credentials(&stage, credentials, edits, issued)?;
                }
                ResultItem::PresignedUrl(url) => {
                    let stage = StageInfo {
                        presigned_url: Some(url.text.clone()),
                        ..StageInfo::default()
                    };
                    snowflake.seal_stage_credentials(&stage, vec![url], edits, issued)?;
                }
            }
            Ok(())
        })?;
        let min_url_count = if has_list_ended {
            1
        } else {
            MAX_UNREPORTED_URLS
        };
        Ok((self.unreported_urls.count() >= min_url_count).then(|| {
            let urls = take(&mut self.unreported_urls).save();
            self.snowflake.create_event(Change::ResultUrls(urls))
        }))
    }

    /// The response to a PUT or GET has no rows. It is read whole, so that the driver can display
    /// the refusal of its stage.
    pub fn can_stream(&self) -> bool {
        self.format == BodyFormat::Text || (self.parser.has_rows() && self.buffered_bytes() == 0)
    }

    /// Returns the length so far of a stage that has not ended.
    pub fn buffered_bytes(&self) -> usize {
        self.parser.buffered_bytes()
    }

    /// Fails if the response has ended inside a stage.
    pub fn finish(&self) -> Result<(), Refusal> {
        self.parser.finish()
    }
}
