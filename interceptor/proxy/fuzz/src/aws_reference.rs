//! Signature Version 4 for S3 in us-east-1, written independently of the proxy's code.

use aws_lc_rs::{digest, hmac};
use http::request::Parts;
use memchr::memmem;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

/// Stands for a signature in the input, because a fuzzer can't compute one.
pub const SIGNATURE_MARKER: &str = "$X";

/// Signs one request, and then the chunks of its body.
pub struct Signer {
    key: Vec<u8>,
    timestamp_and_scope: String,
    /// The latest signature.
    previous: String,
}

impl Signer {
    /// Returns a signer for `secret_key` at `timestamp`, which has the form `20130524T000000Z`.
    pub fn new(secret_key: &str, timestamp: &str) -> Self {
        let scope = format!("{}/us-east-1/s3/aws4_request", &timestamp[..8]);
        let root_key = format!("AWS4{secret_key}").into_bytes();
        Self {
            key: (scope.split('/')).fold(root_key, |key, part| compute_hmac(&key, part)),
            timestamp_and_scope: format!("{timestamp}\n{scope}"),
            previous: String::new(),
        }
    }

    /// Returns the signature of `head` with the headers `names`, and of `body`.
    pub fn sign_request(&mut self, head: &Parts, names: &[&str], body: &[u8]) -> String {
        let query = head.uri.query().unwrap_or_default();
        let parameters = form_urlencoded::parse(query.as_bytes());
        let parameters = parameters.filter(|(name, _)| name != "X-Amz-Signature");
        let mut pairs = Vec::from_iter(parameters.map(|it| [encode(&it.0), encode(&it.1)]));
        pairs.sort();
        let payload_hash = match join_values(head, "x-amz-content-sha256") {
            declared if !declared.is_empty() => declared,
            _ if query.contains("X-Amz-Signature=") => "UNSIGNED-PAYLOAD".to_owned(),
            _ => compute_hash(body),
        };
        let format_header = |name: &&str| format!("{name}:{}\n", join_values(head, name));
        let lines = [
            head.method.as_str(),
            head.uri.path(),
            &Vec::from_iter(pairs.iter().map(|pair| pair.join("="))).join("&"),
            &String::from_iter(names.iter().map(format_header)),
            &names.join(";"),
            &payload_hash,
        ];
        self.sign_text("", &compute_hash(lines.join("\n").as_bytes()))
    }

    /// Returns the `aws-chunked` `body` with a signature for each marker in its framing, and its
    /// object. Returns `None` if the framing is invalid.
    pub fn sign_chunks(&mut self, mut body: &[u8]) -> Option<[Vec<u8>; 2]> {
        let (mut output, mut object) = (Vec::new(), Vec::new());
        loop {
            let line = body.split_off(..memmem::find(body, b"\r\n")? + 2)?;
            let line = str::from_utf8(line).ok()?;
            let size = usize::from_str_radix(line.split([';', '\r']).next()?, 16).ok()?;
            let data = body.split_off(..size)?;
            let hashes = [&self.previous[..], &compute_hash(b""), &compute_hash(data)].join("\n");
            let signature = self.sign_text("-PAYLOAD", &hashes);
            output.extend(line.replace(SIGNATURE_MARKER, &signature).bytes());
            if size == 0 {
                output.extend(self.sign_trailer(body));
                return Some([output, object]);
            }
            body = body.strip_prefix(b"\r\n")?;
            output.extend([data, b"\r\n"].concat());
            object.extend(data);
        }
    }

    fn sign_trailer(&mut self, trailer: &[u8]) -> Vec<u8> {
        let (mut output, mut fields) = (Vec::new(), Vec::<String>::new());
        for line in trailer.split_inclusive(|byte| *byte == b'\n') {
            let text = str::from_utf8(line).unwrap_or_default();
            if let Some((name, value)) = text.split_once(':') {
                let name = name.trim().to_ascii_lowercase();
                if name == "x-amz-trailer-signature" {
                    fields.sort();
                    let hash = compute_hash(fields.concat().as_bytes());
                    let hashes = format!("{}\n{hash}", self.previous);
                    let signature = self.sign_text("-TRAILER", &hashes);
                    output.extend(text.replace(SIGNATURE_MARKER, &signature).bytes());
                    continue;
                }
                fields.push(format!("{name}:{}\n", value.trim()));
            }
            output.extend(line);
        }
        output
    }

    fn sign_text(&mut self, suffix: &str, hashes: &str) -> String {
        let context = &self.timestamp_and_scope;
        let text = format!("AWS4-HMAC-SHA256{suffix}\n{context}\n{hashes}");
        self.previous = encode_hex(&compute_hmac(&self.key, &text));
        self.previous.clone()
    }
}

/// Returns the values of the header `name`, each with single spaces between its words.
fn join_values(head: &Parts, name: &str) -> String {
    let values = head.headers.get_all(name).iter().map(|value| {
        let value = String::from_utf8_lossy(value.as_bytes());
        Vec::from_iter(value.split(' ').filter(|word| !word.is_empty())).join(" ")
    });
    Vec::from_iter(values).join(",")
}

fn encode(text: &str) -> String {
    const RESERVED: &percent_encoding::AsciiSet =
        &(NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_')).remove(b'~');
    utf8_percent_encode(text, RESERVED).to_string()
}

fn compute_hmac(key: &[u8], text: &str) -> Vec<u8> {
    let key = hmac::Key::new(hmac::HMAC_SHA256, key);
    hmac::sign(&key, text.as_bytes()).as_ref().to_vec()
}

fn compute_hash(bytes: &[u8]) -> String {
    encode_hex(digest::digest(&digest::SHA256, bytes).as_ref())
}

fn encode_hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
