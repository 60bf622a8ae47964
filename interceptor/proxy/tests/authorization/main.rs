//! Authorization and injection together, with no network: a request in, a request or a refusal out.

mod aws;
mod captured;
mod field_properties;
mod fields;
mod git_push;
mod handles;
mod json_stream;
mod method_override;
mod properties;
mod sealing;
mod services;
mod shared_host;
mod snowflake;
mod snowflake_rest;

use std::io::{Read, Write};

use http::header::{CONTENT_ENCODING, CONTENT_LENGTH, HOST};
use http::request::Parts;
use http::{HeaderName, Request};
use interceptor_proxy::authz::{Secret, apply_permit};
use interceptor_proxy::base::origin::Origin;
use interceptor_proxy::base::refusal::{Reason, Refusal};
use interceptor_proxy::policy::Policy;
use interceptor_proxy::service::{Authorization, Authorizer};
use serde_json::json;

const PLACEHOLDER: &str =
    "PLACEHOLDER_xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx";
const SECRET: &str = "ver1-real0token";
/// The placeholder and the token of the service `other`, if a test has one.
const OTHER_PLACEHOLDER: &str =
    "OTHER_yyyyyyyyyyyyyyyyyyyyyyyyyyyyyyyyyyyyyyyyyyyyyyyyyyyyyyyyyyyyyyyyyy";
const OTHER_SECRET: &str = "7:Z+q/w=&r;t \"u%v";
const RESULT_URL: &str = "/results/c0?X-Amz-Signature=SIG";

const RESULT_HOSTS: [&str; 5] = [
    "b.s3.mock.test",
    "node-flow.s3.mock.test",
    "py3-flow.s3.mock.test",
    "py4-flow.s3.mock.test",
    "py5-flow.s3.mock.test",
];

/// Returns the authorizer of a sandbox that has logged in, and has been issued a result URL on each of
/// [`RESULT_HOSTS`].
/// `table` is a service's table, which gets the placeholder and a token.
fn create_authorizer(table: &str, other_tables: &str) -> Authorizer {
    let token = "token = { env = \"T\" }";
    let text = format!(
        "{table}
placeholder = {PLACEHOLDER:?}
{token}
{other_tables}"
    );
    let authorizer = Authorizer::offline(text.parse::<Policy>().unwrap()).unwrap();
    let expiry_seconds = u64::from(u32::MAX);
    let url_entries = RESULT_HOSTS.map(|host| {
        let url = format!("{host}{RESULT_URL}");
        let digest = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, url.as_bytes());
        [
            &digest.as_ref()[..16],
            &(expiry_seconds * 1000).to_be_bytes(),
        ]
        .concat()
    });
    let expiry = json!({ "secs_since_epoch": expiry_seconds, "nanos_since_epoch": 0 });
    let update = json!({ "Snowflake": {
        "added_tokens": ["SESSION1", "SESSION2", "MASTER1"],
        "removed_tokens": [],
        "added_urls": {
            "urls": base64::Engine::encode(&base64::prelude::BASE64_STANDARD, url_entries.concat()),
            "hosts": RESULT_HOSTS.map(|host| (host, &expiry)),
        },
        "is_logout_queue_full": false,
    }});
    authorizer.apply_update("snowflake", serde_json::from_value(update).unwrap());
    authorizer
}

#[derive(Clone, Debug)]
struct Message {
    head: Parts,
    /// Before its content coding.
    body: Vec<u8>,
}

impl Message {
    /// Parses an HTTP/1.1 request, with `<P>` for the placeholder and `<O>` for the other one.
    fn parse(text: &str) -> Self {
        let text = text
            .replace("<P>", PLACEHOLDER)
            .replace("<O>", OTHER_PLACEHOLDER);
        let mut headers = [httparse::EMPTY_HEADER; 32];
        let mut parsed = httparse::Request::new(&mut headers);
        let length = parsed.parse(text.as_bytes()).unwrap().unwrap();
        let mut request = Request::builder()
            .method(parsed.method.unwrap())
            .uri(parsed.path.unwrap());
        for header in parsed
            .headers
            .iter()
            .filter(|header| header.name != CONTENT_LENGTH)
        {
            request = request.header(header.name, header.value);
        }
        let body = text[length..].trim_end_matches('\n').into();
        Self {
            head: request.body(()).unwrap().into_parts().0,
            body,
        }
    }

    fn new(line: &str, host: &str, headers: &[&str], body: &str) -> Self {
        let headers: String = headers.iter().map(|header| format!("{header}\n")).collect();
        Self::parse(&format!("{line} HTTP/1.1\nHost: {host}\n{headers}\n{body}"))
    }

    fn get_header(&self, name: impl TryInto<HeaderName>) -> &str {
        let value = name
            .try_into()
            .ok()
            .and_then(|name| self.head.headers.get(name));
        value.map_or("", |value| value.to_str().unwrap())
    }

    fn parse_json(&self) -> serde_json::Value {
        serde_json::from_slice(&self.body).unwrap()
    }

    /// Returns everything that the server would receive.
    fn format_text(&self) -> String {
        let headers = self.head.headers.iter();
        let headers: String = headers
            .map(|(name, value)| format!("{name}: {}\n", String::from_utf8_lossy(value.as_bytes())))
            .collect();
        format!(
            "{} {}\n{headers}\n{}",
            self.head.method,
            self.head.uri,
            String::from_utf8_lossy(&self.body)
        )
    }

    fn get_origin(&self) -> Origin {
        Origin {
            endpoint: self.get_header(HOST).parse().unwrap(),
            is_tls: true,
        }
    }

    fn forward(&self, authorizer: &Authorizer) -> Result<Self, Refusal> {
        self.forward_in_chunks(authorizer, &self.get_origin(), usize::MAX)
    }

    fn get_refusal_reason(&self, authorizer: &Authorizer) -> Option<Reason> {
        self.forward(authorizer).err().map(|refusal| refusal.reason)
    }

    /// Returns the upstream request when the body arrives in chunks of `chunk_size` bytes.
    fn forward_in_chunks(
        &self,
        authorizer: &Authorizer,
        origin: &Origin,
        chunk_size: usize,
    ) -> Result<Self, Refusal> {
        let is_gzip = self.get_header(CONTENT_ENCODING) == "gzip";
        let encoded = if is_gzip {
            compress_gzip(&self.body)
        } else {
            self.body.clone()
        };
        let mut sent = self.clone();
        sent.head
            .headers
            .insert(CONTENT_LENGTH, encoded.len().into());
        let authorization = authorizer.authorize(origin, &sent.head)?;
        if let Some(mut inspector) = authorizer.create_push_inspector(&authorization, &sent.head)? {
            (encoded.chunks(chunk_size)).try_for_each(|chunk| inspector.push(chunk))?;
            inspector.finish()?;
        }
        let request = match authorization {
            Authorization::Complete(request) => request,
            Authorization::Pending(mut pending) => {
                let inspector = &mut pending.inspector;
                for chunk in encoded.chunks(chunk_size) {
                    inspector.push(chunk.to_vec().into());
                    while (inspector.process_chunk()).map_err(|refusal| {
                        inspector.add_json_path(refusal, [&encoded[..]].into_iter())
                    })? {}
                }
                pending.finish(&sent.head)?
            }
        };
        let secrets: Vec<_> = (authorizer.placeholders().placeholders().keys())
            .filter_map(|name| {
                let token = if &**name == "other" {
                    OTHER_SECRET
                } else {
                    SECRET
                };
                let reference = authorizer.get_secret_ref(name)?;
                Some(Box::new(Secret::new(reference, token.to_owned().into())))
            })
            .collect();
        if let Some(edited) = apply_permit(request.permit(), &secrets, origin, &mut sent.head)? {
            assert_eq!(sent.get_header(CONTENT_LENGTH), edited.len().to_string());
            sent.body = if is_gzip {
                decompress_gzip(&edited)
            } else {
                edited.into()
            };
        }
        sent.head.headers.remove(CONTENT_LENGTH);
        Ok(sent)
    }
}

fn compress_gzip(plain: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(plain).unwrap();
    encoder.finish().unwrap()
}

fn decompress_gzip(encoded: &[u8]) -> Vec<u8> {
    let mut plain = Vec::new();
    flate2::read::GzDecoder::new(encoded)
        .read_to_end(&mut plain)
        .unwrap();
    plain
}
