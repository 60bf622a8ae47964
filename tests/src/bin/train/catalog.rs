//! The HTTP APIs of the workload, their policy, and their exchanges. The `index` of a `create_*`
//! function selects a variant of its exchange.

use std::path::PathBuf;

use interceptor_tests::{MockServer, TestEnv};

use crate::content::{Generator, PROMPT, SQL};
use crate::credential::{AWS_REGION, Credential};
use crate::exchange::{Exchange, Framing, Message};

#[derive(Clone, Copy)]
pub struct Api {
    pub host: &'static str,
    pub credential: Credential,
}

impl Api {
    const fn new(host: &'static str, credential: Credential) -> Self {
        Self { host, credential }
    }
}

pub const TRACKER: Api = Api::new("tracker.example.net", Credential::Bearer("TRACKER_TOKEN"));
pub const MODEL: Api = Api::new("llm.example.net", Credential::ApiKey("MODEL_TOKEN"));
pub const SEARCH: Api = Api::new("search.example.net", Credential::Query("SEARCH_TOKEN"));
pub const REGISTRY: Api = Api::new("mirror.packages.example.org", Credential::None);
pub const WAREHOUSE: Api = Api::new(
    "fleet-telemetry.snowflakecomputing.com",
    Credential::Bearer("SNOWFLAKE_TOKEN"),
);
pub const BEDROCK: Api = Api::new(
    "bedrock-runtime.eu-north-1.amazonaws.com",
    Credential::Aws("bedrock"),
);
pub const BUCKET: Api = Api::new(
    "fleet-logs.s3.eu-north-1.amazonaws.com",
    Credential::Aws("s3"),
);

/// The hosts whose server offers only HTTP/1.1.
pub const HTTP1_HOSTS: [&str; 4] = [TRACKER.host, REGISTRY.host, WAREHOUSE.host, BUCKET.host];
pub const HTTP2_HOSTS: [&str; 3] = [MODEL.host, SEARCH.host, BEDROCK.host];

type Headers = &'static [(&'static str, &'static str)];

const CLIENT_HEADERS: [Headers; 3] = [
    &[("user-agent", "curl/8.9.1"), ("accept", "*/*")],
    &[
        ("user-agent", "python-requests/2.32.3"),
        ("accept-encoding", "gzip, deflate, br"),
        ("accept", "application/json"),
    ],
    &[
        ("user-agent", "fleet-sdk/4.2.0 (Linux; node 22.11)"),
        ("accept", "application/json"),
        ("accept-language", "en"),
        ("x-sdk-retry-count", "0"),
        ("baggage", "release=2026.3,stage=nightly%20build"),
    ],
];
const SERVER_HEADERS: [Headers; 2] = [
    &[("server", "gateway")],
    &[
        ("cache-control", "private, max-age=60"),
        ("etag", "W/\"7c1f09e2b44d\""),
        ("strict-transport-security", "max-age=31536000"),
        ("vary", "Accept, Accept-Encoding"),
        ("x-ratelimit-remaining", "4987"),
    ],
];

/// Writes a policy that has every API, and routes them to `servers`.
pub fn write_policy(env: &TestEnv, servers: &[&MockServer]) -> PathBuf {
    env.write("tracker.token", "trk_9fK2mQx7LpZ04vRbT6yHc1WnE8sD");
    env.write(
        "model.token",
        format!("mk-{}", "Jq5_uY3e-Xo81BgA".repeat(6)),
    );
    env.write("search.token", "6b0d93e1c7a2485f9e04d1b8a3c5f762");
    env.write(
        "fleet.token",
        format!("ver:3-hint:88-{}", "Ue7/Kd2+".repeat(30)),
    );
    let aws_keys =
        r#"{"AccessKeyId": "AKIDTRAINING", "SecretAccessKey": "p8Rw/Tn3Zc+Lh6VyB0eGs4Jm"}"#;
    env.write("aws.json", aws_keys);
    let [tracker, model, search] = [TRACKER, MODEL, SEARCH].map(|api| api.host);
    let toml = format!(
        r#"[service.tracker]
           hosts = "{tracker}"
           inject = "bearer"
           token.file = "tracker.token"
           seal = [{{ route = "POST /v3/exports", json = "download_key" }}]

           [service.model]
           hosts = "{model}"
           inject = [{{ header = "X-Api-Key" }}, "bearer"]
           token.file = "model.token"
           routes.deny = ["POST /v2/admin/**", "* /**/keys"]

           [service.search]
           hosts = "{search}"
           inject.query = "key"
           token.file = "search.token"
           routes.allow = "GET /indexes/*/documents"

           [service.snowflake]
           account = "fleet-telemetry"
           token.file = "fleet.token"

           [service.aws]
           token.file = "aws.json"
           regions = "{AWS_REGION}"
           services = ["s3", "bedrock-runtime"]
           buckets = "fleet-logs"

           [allow]
           presets = ["pypi", "npm"]
           hosts = "*.packages.example.org""#
    );
    env.write_policy(&toml, servers)
}

fn build_exchange(index: usize, line: &str, request: Message, response: Message) -> Exchange {
    Exchange {
        request_line: line.to_owned(),
        request: request.with_headers(CLIENT_HEADERS[index % CLIENT_HEADERS.len()]),
        response: response.with_headers(SERVER_HEADERS[index % SERVER_HEADERS.len()]),
    }
}

/// Returns a small JSON response. Some are compressed, and some have no `Content-Length`.
fn create_small_response(generator: &mut Generator, index: usize) -> Message {
    let response = Message::from_json(generator.generate_json(40..3000));
    match index % 12 {
        4 => response.compress_body(),
        7 => response.with_framing(Framing::Chunks),
        _ => response,
    }
}

pub fn create_ticket_call(generator: &mut Generator, index: usize) -> Exchange {
    let id = generator.pick_number(1..50_000);
    let ticket = Message::from_json(generator.generate_json(30..2500));
    let (line, request) = match index % 5 {
        0 => (format!("GET /v3/tickets/{id}"), Message::default()),
        1 => (format!("POST /v3/tickets/{id}/comments"), ticket),
        2 => (format!("PATCH /v3/tickets/{id}"), ticket),
        3 => (
            format!("GET /v3/tickets?after={id}&sort=updated"),
            Message::default(),
        ),
        _ => {
            let form = format!("ticket={id}&note=needs+a+second+look%21");
            let request = Message::new("application/x-www-form-urlencoded", form);
            ("POST /v3/reminders".into(), request)
        }
    };
    let response = create_small_response(generator, index);
    build_exchange(index, &line, request, response)
}

pub fn create_sealed_call(generator: &mut Generator, index: usize) -> Exchange {
    let request = Message::from_json(generator.generate_json(30..200));
    let key = generator.pick_number(usize::MAX / 2..usize::MAX);
    let export = generator.generate_json(200..4000);
    let response = format!(r#"{{"export":{export},"download_key":"dl_{key}"}}"#);
    build_exchange(
        index,
        "POST /v3/exports",
        request,
        Message::from_json(response),
    )
}

pub fn create_search_call(generator: &mut Generator, index: usize) -> Exchange {
    let line = format!("GET /indexes/manuals/documents?q=brake%20pads&offset={index}");
    let response = create_small_response(generator, index);
    build_exchange(index, &line, Message::default(), response)
}

pub fn create_metadata_call(generator: &mut Generator, index: usize) -> Exchange {
    let line = format!("GET /simple/library-{index}/");
    let response = create_small_response(generator, index);
    build_exchange(index, &line, Message::default(), response)
}

fn create_statement(generator: &mut Generator, index: usize, sql: &str) -> Exchange {
    let line = match index % 2 {
        0 => "POST /api/v2/statements",
        _ => "POST /api/v2/statements?nullable=true&async=false",
    };
    let request = format!(r#"{{"warehouse":"FLEET_WH","statement":"{sql}","schema":"RAW"}}"#);
    let response = create_small_response(generator, index);
    build_exchange(index, line, Message::from_json(request), response)
}

pub fn create_small_statement(generator: &mut Generator, index: usize) -> Exchange {
    let sql = generator.generate_text(SQL, 20..3000);
    create_statement(generator, index, &sql)
}

pub fn create_large_statement(generator: &mut Generator, index: usize) -> Exchange {
    let fragments = if index % 4 == 3 { PROMPT } else { SQL };
    let sql = generator.generate_text(fragments, 70_000..700_000);
    create_statement(generator, index, &sql)
}

pub fn create_result_download(generator: &mut Generator, index: usize) -> Exchange {
    let line = format!("GET /api/v2/statements/01c7e5aa-0302-91d4-0000-{index:012}?partition=3");
    let response = Message::from_json(generator.generate_json(20_000..600_000));
    build_exchange(index, &line, Message::default(), response.compress_body())
}

fn create_prompt(generator: &mut Generator) -> Message {
    let prompt = generator.generate_text(PROMPT, 200..12_000);
    Message::from_json(format!(
        r#"{{"max_tokens":4096,"messages":[{{"role":"user","content":"{prompt}"}}]}}"#
    ))
}

pub fn create_completion(generator: &mut Generator, index: usize) -> Exchange {
    let request = create_prompt(generator);
    let response = create_small_response(generator, index);
    build_exchange(index, "POST /model/medium/converse", request, response)
}

pub fn create_event_stream(generator: &mut Generator, index: usize) -> Exchange {
    let prefix = ["", "event: block_delta\n"][index % 2];
    let mut events = String::new();
    for _ in 0..generator.pick_number(40..260) {
        let text = generator.generate_text(PROMPT, 1..2);
        events +=
            &format!("{prefix}data: {{\"index\":0,\"delta\":{{\"content\":\"{text}\"}}}}\n\n");
    }
    let response = Message::new("text/event-stream; charset=utf-8", events);
    let (request, response) = (
        create_prompt(generator),
        response.with_framing(Framing::Events),
    );
    build_exchange(index, "POST /v2/chat", request, response)
}

fn create_file(generator: &mut Generator, index: usize) -> Message {
    let file = match index % 6 {
        5 => Message::from_json(generator.generate_json(100_000..500_000)),
        _ => Message::new(
            "application/zip",
            generator.generate_binary(200_000..3_000_000),
        ),
    };
    match index % 4 {
        1 => file.with_framing(Framing::Chunks),
        _ => file,
    }
}

pub fn create_download(generator: &mut Generator, index: usize) -> Exchange {
    let line = format!("GET /attachments/{index}/content");
    build_exchange(
        index,
        &line,
        Message::default(),
        create_file(generator, index),
    )
}

pub fn create_upload(generator: &mut Generator, index: usize) -> Exchange {
    let line = format!("PUT /attachments/{index}/content");
    let request = create_file(generator, index);
    build_exchange(index, &line, request, create_small_response(generator, 0))
}

pub fn create_object_call(generator: &mut Generator, index: usize) -> Exchange {
    let object = Message::new(
        "binary/octet-stream",
        generator.generate_binary(100..90_000),
    );
    let (method, request, response) = match index % 2 {
        0 => ("GET", Message::default(), object),
        _ => ("PUT", object, Message::default()),
    };
    build_exchange(
        index,
        &format!("{method} /2026/03/part-{index}"),
        request,
        response,
    )
}
