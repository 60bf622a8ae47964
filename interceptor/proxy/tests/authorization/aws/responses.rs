//! Keys and session tokens in responses.

use super::*;

#[test]
fn issued_keys_become_handle_or_are_withheld() {
    let authorizer = create_authorizer(TABLE, "");
    let host = "lakeformation.us-east-1.amazonaws.com";
    let request = create_request("POST /GetTemporaryGlueTableCredentials", host, &[], "{}");
    let read_response = |body: &str| request.send(&authorizer).unwrap().read_response(200, body);
    let keys =
        r#"{"AccessKeyId" : "ASIA1", "SecretAccessKey":"se\/cret", "SessionToken":"to\u003dken"}"#;
    let sealed: serde_json::Value = serde_json::from_str(&read_response(keys).unwrap()).unwrap();
    assert_eq!(sealed["AccessKeyId"], sealed["SecretAccessKey"]);
    assert_eq!(sealed["SessionToken"], "interceptor-session-token");

    let handle = sealed["AccessKeyId"].as_str().unwrap();
    let message = Message::new("GET /a", BUCKET_HOST, &[], "").sign_with(handle, "s3");
    let sent = message.send(&authorizer).unwrap().message;
    assert!(
        sent.get_header("authorization")
            .contains("Credential=ASIA1/")
    );
    assert_eq!(sent.get_header("x-amz-security-token"), "to=ken");
    assert_eq!(
        message.get_aws_refusal(&create_authorizer(TABLE, "")),
        Some(ForeignCredential)
    );

    for body in [
        "{}",
        &format!("[{keys},{keys}]"),
        &keys.replace("AccessKeyId", "Id"),
    ] {
        assert!(read_response(body).is_err(), "{body}");
    }
}

#[test]
fn error_keeps_code_and_loses_session_token() {
    let authorizer = create_authorizer(TABLE, "");
    let request = create_request("GET /a", BUCKET_HOST, &[], "");
    for (error, expected) in [
        (
            "<Error><Code>A</Code><CanonicalRequest>x-amz-security-token:T\n</CanonicalRequest>\
             <CanonicalRequestBytes>54</CanonicalRequestBytes></Error>",
            "<Error><Code>A</Code><CanonicalRequest></CanonicalRequest>\
             <CanonicalRequestBytes></CanonicalRequestBytes></Error>",
        ),
        (
            "<ArgumentValue>Signature=ab12</ArgumentValue>",
            "<ArgumentValue>Signature=</ArgumentValue>",
        ),
        (
            r#"{"message":"x-amz-security-token:T\/o+k\u003d\nhost"}"#,
            r#"{"message":"x-amz-security-token:\nhost"}"#,
        ),
    ] {
        assert_eq!(
            request
                .send(&authorizer)
                .unwrap()
                .read_response(403, error)
                .unwrap(),
            expected
        );
    }
}

#[test]
fn binary_error_keeps_length_and_loses_session_token() {
    let sent = create_request("GET /a", BUCKET_HOST, &[], "").send(&create_authorizer(TABLE, ""));
    let error = sent
        .unwrap()
        .read_bytes(403, b"\xa2x-amz-security-token:Token\n\xff");
    assert_eq!(error.unwrap(), b"\xa2x-amz-security-token:xxxxx\n\xff");
}

#[test]
fn s3_stage_keys_become_handle_for_that_stage() {
    let stages =
        format!("stages = ['https://{BUCKET_HOST}/a/', 'https://other.s3.amazonaws.com/']");
    let authorizer =
        snowflake::create_account_authorizer(&format!("{stages}\n[allow]\nhosts = ['{S3_HOST}']"));
    let credentials = json!({ "AWS_KEY_ID": "ASIA1", "AWS_SECRET_KEY": "hunter2", "AWS_TOKEN": "hunter3",
                              "AWS_ID": "ASIA1", "AWS_KEY": "hunter2" });
    let stage = json!({ "creds": credentials, "locationType": "S3", "location": "ours/a/", "region": "us-east-1" });
    let reply = json!({ "data": { "stageInfo": stage, "uploadInfo": stage } }).to_string();
    let query = snowflake::create_request("POST /queries/v1/query-request", &[], "");
    let reply = query
        .send(&authorizer)
        .unwrap()
        .read_response(200, &reply)
        .unwrap();
    assert!(!reply.contains("hunter"), "{reply}");

    let reply: serde_json::Value = serde_json::from_str(&reply).unwrap();
    let handle = reply["data"]["stageInfo"]["creds"]["AWS_KEY_ID"]
        .as_str()
        .unwrap();
    let send = |line, host| {
        Message::new(line, host, &[], "data")
            .sign_with(handle, "s3")
            .send(&authorizer)
    };
    assert!(send("PUT /ours/a/file", S3_HOST).is_ok());
    for (line, host, expected) in [
        ("PUT /theirs/file", S3_HOST, PlaceholderMisuse),
        (
            "PUT /a/file?x-amz-copy-source=ours/b/file",
            BUCKET_HOST,
            RouteNotAllowed,
        ),
    ] {
        assert_eq!(send(line, host).err().unwrap().reason, expected, "{line}");
    }
    let sent = send("PUT /a/file", BUCKET_HOST).unwrap();
    assert_eq!(sent.message.get_header("x-amz-security-token"), "hunter3");
    let error = "<Error><Code>ExpiredToken</Code><Token-0>hunter3</Token-0></Error>";
    assert_eq!(
        sent.read_response(400, error).unwrap(),
        error.replace("hunter3", "")
    );
    assert_eq!(
        send("PUT /b/file", BUCKET_HOST).err().unwrap().reason,
        RouteNotAllowed
    );
    assert_eq!(
        send("PUT /file", "other.s3.amazonaws.com")
            .err()
            .unwrap()
            .reason,
        PlaceholderMisuse
    );
}
