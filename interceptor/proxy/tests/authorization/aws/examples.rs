//! The signatures in AWS's documentation of Signature Version 4, and of its chunked uploads.

use aws_lc_rs::hmac;
use interceptor_proxy::authz::sigv4::ClientSignature;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const KEYS: AwsKeys = AwsKeys {
    access_key_id: "AKIAIOSFODNN7EXAMPLE",
    secret_access_key: "wJalrXUtnFEMI/K7MDENG/bPxRfiCYEXAMPLEKEY",
    session_token: None,
};
const HOST: &str = "examplebucket.s3.amazonaws.com";
const SCOPE: &str = "20130524/us-east-1/s3/aws4_request";
const CHECKSUM: &str = "x-amz-checksum-crc32c:sOO8/Q==";
const CHUNK_SIZES: [usize; 3] = [65536, 1024, 0];

fn send_example(message: &Message) -> Sent {
    message
        .send_to_aws(&create_authorizer(TABLE, ""), KEYS, get_example_time())
        .unwrap()
}

fn get_signature(message: &Message) -> &str {
    message
        .get_header("authorization")
        .rsplit('=')
        .next()
        .unwrap()
}

#[test]
fn request_gets_published_signature() {
    let put_headers = [
        "Date: Fri, 24 May 2013 00:00:00 GMT",
        "x-amz-storage-class: REDUCED_REDUNDANCY",
    ];
    for (line, headers, body, expected) in [
        (
            "GET /test.txt",
            &["Range: bytes=0-9"][..],
            "",
            "f0e8bdb87c964420e857bd35b5d6ed310bd44f0170aba48dd91039c6036bdb41",
        ),
        (
            "PUT /test%24file.text",
            &put_headers,
            "Welcome to Amazon S3.",
            "98ad721746da40c64f1a55b78f14c238d841ea1380cd77a1b5971af0ece108bd",
        ),
        (
            "GET /?lifecycle",
            &[],
            "",
            "fea454ca298b7da1c68078a5d1bdbfbbe0d65c699e0f91ac7a200a0136783543",
        ),
        (
            "GET /?max-keys=2&prefix=J",
            &[],
            "",
            "34b48302e7b5fa45bde8084f4b7868a86f0a534bc59db6670ed5711ef69dc6f7",
        ),
    ] {
        let hash = format!("x-amz-content-sha256: {}", hash_payload(body.as_bytes()));
        let message = Message::new(line, HOST, &[headers, &[&hash]].concat(), body);
        assert_eq!(
            get_signature(&send_example(&message.sign_with(PLACEHOLDER, "s3")).message),
            expected
        );
    }
}

#[test]
fn published_presigned_url_is_verified() {
    let line = "GET /test.txt?X-Amz-Algorithm=AWS4-HMAC-SHA256\
                &X-Amz-Credential=AKIAIOSFODNN7EXAMPLE%2F20130524%2Fus-east-1%2Fs3%2Faws4_request\
                &X-Amz-Date=20130524T000000Z&X-Amz-Expires=86400&X-Amz-SignedHeaders=host\
                &X-Amz-Signature=aeeed9bbccd4d02ee5c0109b86d86835f995330da4c265957d157751f604d404";
    for (line, is_valid) in [(line, true), (&line.replace("86400", "86401"), false)] {
        let head = Message::new(line, HOST, &[], "").head;
        let signature = ClientSignature::parse(&head).unwrap().unwrap();
        let result = signature.verify(&head, KEYS.secret_access_key, "UNSIGNED-PAYLOAD");
        assert_eq!(result.is_ok(), is_valid);
    }
}

/// Returns the body of the chunked examples with `signatures`. A fourth is the trailer's.
fn format_body(signatures: &[impl AsRef<str>]) -> Vec<u8> {
    let mut body = String::new();
    for (size, signature) in CHUNK_SIZES.into_iter().zip(signatures) {
        body += &format!(
            "{size:x};chunk-signature={}\r\n{}",
            signature.as_ref(),
            "a".repeat(size)
        );
        body += if size > 0 { "\r\n" } else { "" };
    }
    if let Some(signature) = signatures.get(CHUNK_SIZES.len()) {
        body += &format!(
            "{CHECKSUM}\r\nx-amz-trailer-signature:{}\r\n",
            signature.as_ref()
        );
    }
    (body + "\r\n").into()
}

/// Returns a chunked example as the sandbox signs it: the upstream's head, and the sandbox's body.
fn start_upload(has_trailer: bool) -> (Sent, Vec<u8>) {
    let headers = [
        "Content-Encoding: aws-chunked",
        "x-amz-decoded-content-length: 66560",
        "x-amz-storage-class: REDUCED_REDUNDANCY",
    ];
    let mut message = Message::new(
        "PUT /examplebucket/chunkObject.txt",
        "s3.amazonaws.com",
        &headers,
        "",
    );
    let (suffix, name, value) = match has_trailer {
        true => ("-TRAILER", "x-amz-trailer", "x-amz-checksum-crc32c"),
        false => ("", "content-length", "66824"),
    };
    let payload = format!("STREAMING-AWS4-HMAC-SHA256-PAYLOAD{suffix}");
    message.head.headers.insert(name, value.parse().unwrap());
    message
        .head
        .headers
        .insert("x-amz-content-sha256", payload.parse().unwrap());
    let message = message.sign_with(PLACEHOLDER, "s3");

    let sign = |key: &[u8], text: &str| {
        hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), text.as_bytes())
            .as_ref()
            .to_vec()
    };
    let key = SCOPE
        .split('/')
        .fold(format!("AWS4{PLACEHOLDER}").into_bytes(), |key, part| {
            sign(&key, part)
        });
    let mut steps = Vec::from(CHUNK_SIZES.map(|size| {
        (
            "PAYLOAD",
            format!("{}\n{}", hash_payload(b""), hash_payload(&vec![b'a'; size])),
        )
    }));
    steps
        .extend(has_trailer.then(|| ("TRAILER", hash_payload(format!("{CHECKSUM}\n").as_bytes()))));
    let mut signatures = vec![get_signature(&message).to_owned()];
    for (kind, hashes) in steps {
        let previous = signatures.last().unwrap();
        let text =
            format!("AWS4-HMAC-SHA256-{kind}\n20130524T000000Z\n{SCOPE}\n{previous}\n{hashes}");
        signatures.push(
            sign(&key, &text)
                .iter()
                .map(|byte| format!("{byte:02x}"))
                .collect(),
        );
    }
    (send_example(&message), format_body(&signatures[1..]))
}

/// Returns the rewritten `body` and its object, when it arrives in pieces of `piece_bytes`.
fn transcode(
    mut payload: Box<ChunkedPayload>,
    body: &[u8],
    piece_bytes: usize,
) -> Result<[Vec<u8>; 2], Refusal> {
    let (mut output, mut object) = (Vec::new(), Vec::new());
    for piece in body.chunks(piece_bytes) {
        payload.push(piece, |data| {
            object.extend_from_slice(data);
            Ok(())
        })?;
        output.extend(payload.take_output());
    }
    payload.finish()?;
    output.extend(payload.take_output());
    Ok([output, object])
}

#[test]
fn chunks_and_trailer_get_published_signatures() {
    for expected in [
        &[
            "4f232c4386841ef735655705268965c44a0e4690baa4adea153f7db9fa80a0a9",
            "ad80c730a21e5b8d04586a2213dd63b9a0e99e0e2307b0ade35a65485a288648",
            "0055627c9e194cb4542bae2aa5492e3c1575bbb81b612b7d234b86a503ef5497",
            "b6c6ea8a5354eaf15b3cb7646744f4275b71ea724fed81ceb9323e279d449df9",
        ][..],
        &[
            "106e2a8a18243abcf37539882f36619c00e2dfc72633413f02d3b74544bfeb8e",
            "b474d8862b1487a5145d686f57f013e54db672cee1c953b3010fb58501ef5aa2",
            "1c1344b170168f8e65b41376b44b20fe354e373826ccbbe2c1d40a8cae51e5c7",
            "2ca2aba2005185cf7159c6277faf83795951dd77a3a99e6e65d5c9f85863f992",
            "d81f82fc3505edab99d459891051a732e8730629a2e4a59689829ca17fe2e435",
        ],
    ] {
        for piece_bytes in [1, 97, usize::MAX] {
            let (sent, body) = start_upload(expected.len() == 5);
            assert_eq!(get_signature(&sent.message), expected[0]);
            let result = transcode(sent.payload.unwrap(), &body, piece_bytes).unwrap();
            assert!(result == [format_body(&expected[1..]), vec![b'a'; 66560]]);
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(4),
        failure_persistence: None,
        ..ProptestConfig::with_cases(100)
    })]

    #[test]
    fn changed_or_truncated_signed_body_is_refused(distance in 5..1500_usize, is_truncated: bool) {
        let (sent, mut body) = start_upload(true);
        let index = body.len() - distance;
        match is_truncated {
            true => body.truncate(index),
            false => body[index] = b'~',
        }
        prop_assert!(transcode(sent.payload.unwrap(), &body, 1000).is_err());
    }

    #[test]
    fn unsigned_chunks_yield_their_object(
        chunks in prop::collection::vec("[a0\r\n;]{1,40}", 0..6),
        piece_bytes in 1..50_usize,
    ) {
        let header = "x-amz-content-sha256: STREAMING-UNSIGNED-PAYLOAD-TRAILER";
        let sent = send_example(&Message::new("PUT /a", HOST, &[header], "").sign_with(PLACEHOLDER, "s3"));
        let mut body = String::from_iter(chunks.iter().map(|it| format!("{:x}\r\n{it}\r\n", it.len())));
        body += &format!("0\r\n{CHECKSUM}\r\n\r\n");
        let [_, object] = transcode(sent.payload.unwrap(), body.as_bytes(), piece_bytes).unwrap();
        prop_assert_eq!(object, chunks.concat().into_bytes());
    }
}
