//! Finds the chunk URLs and the stage in a query's reply, and copies the reply as it arrives.

use std::mem::take;

use http::Uri;

use super::stage::{StageInfo, parse_https_url};
use super::stage_credential::{CredentialKind, StageCredential};
use crate::base::host::Endpoint;
use crate::base::json_rewriter::{Edits, JsonRewriter, refuse_unreadable_response};
use crate::base::json_stream::Step::{Item, Key};
use crate::base::json_stream::{Event, StaticPaths, Value};
use crate::base::refusal::Refusal;

const AZURE_KEY: &str = "AZURE_SAS_TOKEN";
const GCS_KEY: &str = "GCS_ACCESS_TOKEN";

/// The paths of rows and chunks are first. A stage is withheld until it ends, because its
/// credentials may precede its location.
const STREAMED_PATH_COUNT: usize = 4;
/// `uploadInfo` repeats `stageInfo`, credentials included.
static PATHS: StaticPaths = &[
    &[Key("data"), Key("rowset")],
    &[Key("data"), Key("rowsetBase64")],
    &[Key("data"), Key("chunks")],
    &[Key("data"), Key("chunks"), Item, Key("url")],
    &[Key("data"), Key("stageInfo")],
    &[Key("data"), Key("stageInfo"), Key("locationType")],
    &[Key("data"), Key("stageInfo"), Key("location")],
    &[Key("data"), Key("stageInfo"), Key("region")],
    &[Key("data"), Key("stageInfo"), Key("endPoint")],
    &[Key("data"), Key("stageInfo"), Key("storageAccount")],
    &[Key("data"), Key("stageInfo"), Key("presignedUrl")],
    &[Key("data"), Key("uploadInfo")],
    &[Key("data"), Key("uploadInfo"), Key("locationType")],
    &[Key("data"), Key("uploadInfo"), Key("location")],
    &[Key("data"), Key("uploadInfo"), Key("region")],
    &[Key("data"), Key("uploadInfo"), Key("endPoint")],
    &[Key("data"), Key("uploadInfo"), Key("storageAccount")],
    &[Key("data"), Key("uploadInfo"), Key("presignedUrl")],
    &[Key("data"), Key("stageInfo"), Key("creds"), Key(AZURE_KEY)],
    &[Key("data"), Key("stageInfo"), Key("creds"), Key(GCS_KEY)],
    &[Key("data"), Key("uploadInfo"), Key("creds"), Key(AZURE_KEY)],
    &[Key("data"), Key("uploadInfo"), Key("creds"), Key(GCS_KEY)],
    &[Key("data"), Key("presignedUrls"), Item],
    &[
        Key("data"),
        Key("stageInfo"),
        Key("creds"),
        Key("AWS_KEY_ID"),
    ],
    &[
        Key("data"),
        Key("stageInfo"),
        Key("creds"),
        Key("AWS_SECRET_KEY"),
    ],
    &[
        Key("data"),
        Key("stageInfo"),
        Key("creds"),
        Key("AWS_TOKEN"),
    ],
    &[Key("data"), Key("stageInfo"), Key("creds"), Key("AWS_ID")],
    &[Key("data"), Key("stageInfo"), Key("creds"), Key("AWS_KEY")],
    &[
        Key("data"),
        Key("uploadInfo"),
        Key("creds"),
        Key("AWS_KEY_ID"),
    ],
    &[
        Key("data"),
        Key("uploadInfo"),
        Key("creds"),
        Key("AWS_SECRET_KEY"),
    ],
    &[
        Key("data"),
        Key("uploadInfo"),
        Key("creds"),
        Key("AWS_TOKEN"),
    ],
    &[Key("data"), Key("uploadInfo"), Key("creds"), Key("AWS_ID")],
    &[Key("data"), Key("uploadInfo"), Key("creds"), Key("AWS_KEY")],
];

/// An item of a query's response that the engine needs.
pub(super) enum ResultItem {
    Chunk(Endpoint, Uri),
    /// The list of chunks has ended.
    ChunksEnd,
    Stage(StageInfo, Vec<StageCredential>),
    /// The URL of one file of a GET.
    PresignedUrl(StageCredential),
}

/// Reads one reply in flat memory.
pub(super) struct ResultParser {
    json: JsonRewriter<StaticPaths>,
    progress: Progress,
}

#[derive(Default)]
struct Progress {
    has_rows: bool,
    stage: StageInfo,
    credentials: Vec<StageCredential>,
}

impl Default for ResultParser {
    fn default() -> Self {
        Self {
            json: JsonRewriter::with_streamed_paths(PATHS, STREAMED_PATH_COUNT),
            progress: Progress::default(),
        }
    }
}

impl ResultParser {
    /// Reads the next `decoded` bytes, calls `on_item` for each item that ends in them, and appends
    /// the finished part of the reply to `output`.
    pub fn push(
        &mut self,
        decoded: &[u8],
        output: &mut Vec<u8>,
        mut on_item: impl FnMut(ResultItem, &mut Edits) -> Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        self.json.push(decoded, output, |event, edits| {
            (self.progress.read_event(event)?).map_or(Ok(()), |item| on_item(item, edits))
        })
    }

    /// Fails if the reply has ended inside a stage.
    pub fn finish(&self) -> Result<(), Refusal> {
        self.json.finish()
    }

    /// Returns whether rows have begun. The reply to a PUT or GET has none.
    pub fn has_rows(&self) -> bool {
        self.progress.has_rows
    }

    /// Returns the length so far of a stage that has not ended.
    pub fn buffered_bytes(&self) -> usize {
        self.json.buffered_bytes()
    }
}

/// Returns what the field `key` of `creds` holds. Older drivers read `AWS_ID` and `AWS_KEY`.
fn classify_credential(key: &str) -> Option<CredentialKind> {
    Some(match key {
        AZURE_KEY => CredentialKind::SignedUrl,
        GCS_KEY => CredentialKind::GcsToken,
        "AWS_KEY_ID" | "AWS_ID" => CredentialKind::AwsKeyId,
        "AWS_SECRET_KEY" | "AWS_KEY" => CredentialKind::AwsSecretKey,
        "AWS_TOKEN" => CredentialKind::AwsSessionToken,
        _ => return None,
    })
}

impl Progress {
    fn read_event(&mut self, event: Event) -> Result<Option<ResultItem>, Refusal> {
        let ([.., Key(key)] | [.., Key(key), Item]) = *PATHS[event.path_index()] else {
            return Ok(None);
        };
        let Event::End {
            value,
            range,
            path_index,
        } = event
        else {
            self.has_rows |= matches!(key, "rowset" | "rowsetBase64");
            return Ok(None);
        };
        let text = match (key, value) {
            ("chunks", _) => return Ok(Some(ResultItem::ChunksEnd)),
            ("stageInfo" | "uploadInfo", _) => {
                let (stage, credentials) = (take(&mut self.stage), take(&mut self.credentials));
                return Ok(Some(ResultItem::Stage(stage, credentials)));
            }
            (_, Value::String(text)) => text,
            (_, Value::UnreadableString) if path_index >= STREAMED_PATH_COUNT => {
                return Err(refuse_unreadable_response(format_args!(
                    "the stage's {key} is too long, or isn't valid Unicode"
                )));
            }
            _ => return Ok(None),
        };
        let field = match key {
            "url" => {
                let url = parse_https_url(&text);
                return Ok(url.map(|(endpoint, url)| ResultItem::Chunk(endpoint, url)));
            }
            _ if !text.is_empty()
                && let Some(kind) = classify_credential(key) =>
            {
                self.credentials.push(StageCredential { kind, text, range });
                return Ok(None);
            }
            "presignedUrls" if !text.is_empty() => {
                let kind = CredentialKind::SignedUrl;
                let credential = StageCredential { kind, text, range };
                return Ok(Some(ResultItem::PresignedUrl(credential)));
            }
            "presignedUrl" if !text.is_empty() => {
                self.stage.presigned_url = Some(text.clone());
                let kind = CredentialKind::SignedUrl;
                self.credentials.push(StageCredential { kind, text, range });
                return Ok(None);
            }
            "locationType" => &mut self.stage.location_type,
            "location" => &mut self.stage.location,
            "region" => &mut self.stage.region,
            "endPoint" => &mut self.stage.end_point,
            "storageAccount" => &mut self.stage.storage_account,
            _ => return Ok(None),
        };
        *field = Some(text);
        Ok(None)
    }
}
