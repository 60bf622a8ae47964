//! Requests to AWS that the engine verifies and signs again.

use aws_lc_rs::digest::{SHA256, digest};
use aws_lc_rs::hmac;
use bytes::Bytes;
use interceptor_tests::{CommandExt, Engine, TestEnv};
use serde_json::json;

use super::{BYTE_STEPS, BYTE_STEPS_TEXT, Connection, Workload, measure_feature};
use crate::cases::{self, Case, Payload};
use crate::harness::BenchHarness;
use crate::origin::{BEDROCK_HOST, S3_HOST};
use crate::report::Row;

const ACCESS_KEY_ID: &str = "AKIABENCHMARKEXAMPLE";
const REGION: &str = "us-east-1";
const CHUNK_BYTES: usize = 64 * 1024;
const CHUNKED_PAYLOAD: &str = "STREAMING-AWS4-HMAC-SHA256-PAYLOAD";

pub fn measure(harness: &BenchHarness) -> Vec<Row> {
    let title = format!("Signing a Bedrock request of {BYTE_STEPS_TEXT}");
    let hashed = measure_feature(harness, &title, BYTE_STEPS, |engine, size| {
        prepare_request(harness, engine, (BEDROCK_HOST, "bedrock"), |signer| {
            let body = cases::generate_records(size);
            let hash = hash_to_hex(body.as_bytes());
            let headers = vec![("content-type", "application/json".to_owned())];
            signer.sign_head("POST", "/model/example/invoke", headers, &hash);
            body.into()
        })
    });
    let title = format!("Signing an `aws-chunked` upload of {BYTE_STEPS_TEXT}");
    let chunked = measure_feature(harness, &title, BYTE_STEPS, |engine, size| {
        prepare_request(harness, engine, (S3_HOST, "s3"), |signer| {
            let headers = vec![
                ("content-encoding", "aws-chunked".to_owned()),
                ("x-amz-content-sha256", CHUNKED_PAYLOAD.to_owned()),
                ("x-amz-decoded-content-length", size.to_string()),
            ];
            signer.sign_head("PUT", "/object", headers, CHUNKED_PAYLOAD);
            signer.sign_chunks(&cases::generate_random_bytes(size))
        })
    });
    vec![hashed, chunked]
}

/// Returns a workload that repeats one request. `sign` signs its head, and returns its body.
fn prepare_request<'a>(
    harness: &'a BenchHarness,
    engine: &Engine,
    (host, signing_name): (&'static str, &str),
    sign: impl FnOnce(&mut Signer) -> Bytes,
) -> Workload<'a> {
    let secret_key = "q7Lw2Xn9Rb4Tz6Kd1Vh8Mc3Jf5Gs0Py+Ea/UoNi2";
    let keys = json!({ "Version": 1, "AccessKeyId": ACCESS_KEY_ID, "SecretAccessKey": secret_key });
    let keys_file = harness
        .env
        .write(harness.env.unique_name("keys"), keys.to_string());
    let (bucket, _) = S3_HOST.split_once('.').unwrap();
    let policy = harness.write_policy(&format!(
        "[service.aws]\ntoken.file = {keys_file:?}\nregions = ['{REGION}']\n\
         services = ['s3', 'bedrock-runtime']\nbuckets = ['{bucket}']"
    ));
    let mut connection = Connection::open(engine.create_sandbox(&policy), host);
    let placeholder = connection.sandbox.env("AWS_ACCESS_KEY_ID");
    let mut signer = Signer::new(harness.env, placeholder, host, signing_name);
    let body = sign(&mut signer);
    let case = Case {
        payload: Payload::Resigned { length: body.len() },
        expected_credential: Some(ACCESS_KEY_ID),
        ..Case::default()
    };
    Box::new(move |count| {
        harness.origin.set_case(&case);
        let headers = Vec::from_iter(signer.headers.iter().map(|(name, value)| (*name, &**value)));
        for _ in 0..count {
            connection.send(signer.method, signer.path, &headers, body.clone());
        }
    })
}

fn encode_hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn hash_to_hex(bytes: &[u8]) -> String {
    encode_hex(digest(&SHA256, bytes).as_ref())
}

/// Signs one request with Signature Version 4, and keeps its head.
struct Signer {
    placeholder: String,
    key: hmac::Key,
    timestamp: String,
    scope: String,
    last_signature: String,
    method: &'static str,
    path: &'static str,
    headers: Vec<(&'static str, String)>,
}

impl Signer {
    fn new(env: &TestEnv, placeholder: &str, host: &str, signing_name: &str) -> Self {
        let date = (env.command("date").args(["-u", "+%Y%m%dT%H%M%SZ"])).assert_success();
        let timestamp = date.stdout.trim().to_owned();
        let scope = format!("{}/{REGION}/{signing_name}/aws4_request", &timestamp[..8]);
        let create_key = |bytes: &[u8]| hmac::Key::new(hmac::HMAC_SHA256, bytes);
        let root_key = create_key(format!("AWS4{placeholder}").as_bytes());
        let key = scope.split('/').fold(root_key, |key, part| {
            create_key(hmac::sign(&key, part.as_bytes()).as_ref())
        });
        Self {
            placeholder: placeholder.to_owned(),
            key,
            headers: vec![("host", host.to_owned()), ("x-amz-date", timestamp.clone())],
            timestamp,
            scope,
            last_signature: String::new(),
            method: "",
            path: "",
        }
    }

    fn sign_text(&mut self, algorithm: &str, hashes: &str) -> String {
        let text = format!("{algorithm}\n{}\n{}\n{hashes}", self.timestamp, self.scope);
        self.last_signature = encode_hex(hmac::sign(&self.key, text.as_bytes()).as_ref());
        self.last_signature.clone()
    }

    fn sign_head(
        &mut self,
        method: &'static str,
        path: &'static str,
        headers: Vec<(&'static str, String)>,
        payload_hash: &str,
    ) {
        (self.method, self.path) = (method, path);
        self.headers.extend(headers);
        self.headers.sort();
        let lines = self
            .headers
            .iter()
            .map(|(name, value)| format!("{name}:{value}\n"));
        let lines: String = lines.collect();
        let names = Vec::from_iter(self.headers.iter().map(|(name, _)| *name)).join(";");
        let request = format!("{method}\n{path}\n\n{lines}\n{names}\n{payload_hash}");
        let signature = self.sign_text("AWS4-HMAC-SHA256", &hash_to_hex(request.as_bytes()));
        let authorization = format!(
            "AWS4-HMAC-SHA256 Credential={}/{}, SignedHeaders={names}, Signature={signature}",
            self.placeholder, self.scope
        );
        self.headers.push(("authorization", authorization));
    }

    /// Returns `object` as an `aws-chunked` body. The head must have been signed.
    fn sign_chunks(&mut self, object: &[u8]) -> Bytes {
        let mut body = Vec::new();
        for chunk in object.chunks(CHUNK_BYTES).chain([&[][..]]) {
            let hashes = [
                self.last_signature.clone(),
                hash_to_hex(b""),
                hash_to_hex(chunk),
            ];
            let signature = self.sign_text("AWS4-HMAC-SHA256-PAYLOAD", &hashes.join("\n"));
            let size_line = format!("{:x};chunk-signature={signature}\r\n", chunk.len());
            body.extend_from_slice(&[size_line.as_bytes(), chunk, b"\r\n"].concat());
        }
        body.into()
    }
}
