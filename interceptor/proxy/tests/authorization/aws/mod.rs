//! Requests to AWS: destinations, actions, signatures, and the keys in responses.

mod destinations;
mod examples;
mod properties;
mod responses;
mod signatures;

use std::time::{Duration, SystemTime};

use interceptor_proxy::authz::sign_request;
use interceptor_proxy::authz::sigv4::{
    ChunkedPayload, SigningInput, compute_headers, hash_payload,
};
use interceptor_proxy::base::aws_keys::AwsKeys;
use interceptor_proxy::service::{HandlerOutput, ResponseHandler};

use super::*;
use Reason::*;

const TABLE: &str = "[service.aws]
regions = ['us-east-1', 'cn-north-1']
services = ['s3', 'sts', 'iam', 'ecr', 'codeartifact', 'lakeformation', 'lambda', 'codepipeline']
buckets = ['ours', 'examplebucket']";
const KEYS: AwsKeys = AwsKeys {
    access_key_id: "AKIAREAL",
    secret_access_key: "real-secret-access-key",
    session_token: None,
};
const S3_HOST: &str = "s3.us-east-1.amazonaws.com";
const BUCKET_HOST: &str = "ours.s3.us-east-1.amazonaws.com";
const STS_HOST: &str = "sts.us-east-1.amazonaws.com";

/// What the upstream gets, and what reads its response.
struct Sent {
    message: Message,
    payload: Option<Box<ChunkedPayload>>,
    handler: Option<ResponseHandler>,
}

/// The time of AWS's examples for S3.
fn get_example_time() -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(1_369_353_600)
}

impl Message {
    /// Signs every header with `key`, which is both the access key ID and the secret access key.
    fn sign_with(mut self, key: &str, service: &str) -> Self {
        let headers = self.head.headers.iter();
        let headers =
            Vec::from_iter(headers.map(|(name, it)| (name.as_str(), it.to_str().unwrap())));
        let payload_hash = match self.get_header("x-amz-content-sha256") {
            "" => hash_payload(&self.body),
            declared => declared.to_owned(),
        };
        let input = SigningInput {
            method: &self.head.method,
            path: self.head.uri.path(),
            query: self.head.uri.query().unwrap_or_default(),
            headers: &headers,
            payload_hash: &payload_hash,
            region: "us-east-1",
            service,
            time: get_example_time(),
        };
        let keys = AwsKeys {
            access_key_id: key,
            secret_access_key: key,
            session_token: None,
        };
        let (signature_headers, _) = compute_headers(&input, keys).unwrap();
        self.head.headers.extend(signature_headers);
        self
    }

    /// Returns the request as it is signed with `keys` at `time`.
    fn send_to_aws(
        &self,
        authorizer: &Authorizer,
        keys: AwsKeys,
        time: SystemTime,
    ) -> Result<Sent, Refusal> {
        let mut message = self.clone();
        let request = match authorizer.authorize(&self.get_origin(), &self.head)? {
            Authorization::Complete(request) => request,
            Authorization::Pending(mut pending) => {
                pending.inspector.push(self.body.clone().into());
                while pending.inspector.process_chunk()? {}
                pending.finish(&self.head)?
            }
        };
        let reference = authorizer.get_secret_ref("aws").into_iter();
        let secrets =
            Vec::from_iter(reference.map(|it| Box::new(Secret::new(it, keys.to_token().unwrap()))));
        apply_permit(
            request.permit(),
            &secrets,
            &self.get_origin(),
            &mut message.head,
        )?;
        let payload = sign_request(request.permit(), &secrets, &mut message.head, || time)?;
        let handler = authorizer.create_response_handler(&request);
        Ok(Sent {
            message,
            payload,
            handler,
        })
    }

    fn send(&self, authorizer: &Authorizer) -> Result<Sent, Refusal> {
        self.send_to_aws(authorizer, KEYS, get_example_time())
    }

    fn get_aws_refusal(&self, authorizer: &Authorizer) -> Option<Reason> {
        self.send(authorizer).err().map(|refusal| refusal.reason)
    }
}

impl Sent {
    /// Returns what the sandbox gets of a response with `status` and `body`.
    fn read_response(self, status: u16, body: &str) -> Result<String, Refusal> {
        Ok(String::from_utf8(self.read_bytes(status, body.as_bytes())?).unwrap())
    }

    fn read_bytes(self, status: u16, body: &[u8]) -> Result<Vec<u8>, Refusal> {
        let (mut handler, mut output) = (self.handler.unwrap(), HandlerOutput::default());
        let (mut head, ()) = http::Response::builder()
            .status(status)
            .body(())
            .unwrap()
            .into_parts();
        assert!(handler.process_head(&mut head, &mut output)?);
        (body.chunks(7)).try_for_each(|it| handler.process_chunk(it, &mut output))?;
        handler.finish(&mut output)?;
        Ok(output.body)
    }
}

/// Returns a request that is signed with the placeholder, for the service that `host` is of.
fn create_request(line: &str, host: &str, headers: &[&str], body: &str) -> Message {
    let services = [
        "sts",
        "iam",
        "ecr",
        "codeartifact",
        "lakeformation",
        "lambda",
    ];
    let service = services.into_iter().find(|name| host.contains(name));
    Message::new(line, host, headers, body).sign_with(PLACEHOLDER, service.unwrap_or("s3"))
}
