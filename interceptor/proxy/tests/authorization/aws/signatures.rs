//! Verification of the client's signature.

use super::*;

#[test]
fn altered_or_foreign_signature_is_refused() {
    let authorizer = create_authorizer(TABLE, "");
    let create = |line, header, body| create_request(line, BUCKET_HOST, &[header], body);
    let alter = |change: fn(&mut Message)| {
        let mut message = create("PUT /a", "A: b", "data");
        change(&mut message);
        message
    };
    let sign = |key, service| Message::new("GET /a", BUCKET_HOST, &[], "").sign_with(key, service);
    let expired = "GET /a?X-Amz-Algorithm=AWS4-HMAC-SHA256&X-Amz-Date=20130524T000000Z&X-Amz-Expires=9\
                   &X-Amz-Credential=<P>/20130524/us-east-1/s3/aws4_request&X-Amz-SignedHeaders=host";
    let many_headers = expired.replace("GET /a?", &format!("GET /a?{}", "x-amz-a=b&".repeat(129)));
    let events = "X-Amz-Content-SHA256: STREAMING-AWS4-HMAC-SHA256-EVENTS";
    for (message, cause) in [
        (alter(|it| it.body.push(b'!')), "doesn't match"),
        (
            alter(|it| it.head.uri = "/b".parse().unwrap()),
            "doesn't match",
        ),
        (
            alter(|it| drop(it.head.headers.remove("a"))),
            "doesn't match",
        ),
        (
            Message::new(&many_headers, BUCKET_HOST, &[], ""),
            "more than 128",
        ),
        (
            create("GET /a?b=1;Signature=c", "A: b", ""),
            "isn't this sandbox's",
        ),
        (
            create_request("POST /", STS_HOST, &["Content-Encoding: gzip"], ""),
            "no Content-Encoding",
        ),
        (sign("AKIATHEIRS", "s3"), "isn't this sandbox's"),
        (sign(PLACEHOLDER, "sts"), "for the service sts"),
        (
            create("GET /a", "X-Amz-Security-Token: theirs", ""),
            "session token",
        ),
        (
            create("GET /a?X-Amz-Credential=theirs", "A: b", ""),
            "isn't this sandbox's",
        ),
        (create("GET /<P>", "A: b", ""), "found in the path"),
        (
            create("GET /a", "X-Amz-Meta-A: <P>", ""),
            "found in the x-amz-meta-a header",
        ),
        (create("PUT /a", "A: b", "<P>"), "found in the request body"),
        (create("TRACE /a", "A: b", ""), "is not signed"),
        (
            create("PUT /a", events, ""),
            "event streams are not supported",
        ),
        (
            Message::new(expired, BUCKET_HOST, &[], ""),
            "expired at 2013",
        ),
        (
            Message::new("GET /a?AWSAccessKeyId=<P>", BUCKET_HOST, &[], ""),
            "Version 2",
        ),
        (
            Message::new("GET /a", BUCKET_HOST, &["Authorization: Bearer <P>"], ""),
            "was found in",
        ),
        (
            create_request("POST /", STS_HOST, &[], "Action=A&B=<P>"),
            "found in the request body",
        ),
    ] {
        let refusal = message.send(&authorizer).err().unwrap();
        assert!(refusal.message.contains(cause), "{cause}: {refusal}");
    }
    assert_eq!(alter(|_| ()).get_aws_refusal(&authorizer), None);
}
