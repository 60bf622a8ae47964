//! The endpoints, buckets and actions that a policy allows.

use super::*;

#[test]
fn only_derived_endpoints_get_signature() {
    let authorizer = create_authorizer(TABLE, "");
    for host in [
        BUCKET_HOST,
        "ours.s3.amazonaws.com",
        "ours.s3.dualstack.us-east-1.amazonaws.com",
        "ours.s3.cn-north-1.amazonaws.com.cn",
        "sts.amazonaws.com",
        "sts-fips.us-east-1.amazonaws.com",
        "lambda.us-east-1.api.aws",
        "api.ecr.us-east-1.amazonaws.com",
        "iam.amazonaws.com",
    ] {
        let sent = create_request("GET /", host, &[], "")
            .send(&authorizer)
            .unwrap()
            .message;
        assert!(
            sent.get_header("authorization")
                .contains("Credential=AKIAREAL/"),
            "{host}"
        );
        assert!(!sent.format_text().contains(PLACEHOLDER));
    }
    for (host, remedy) in [
        (
            "theirs.s3.us-east-1.amazonaws.com",
            "buckets = [\"theirs\"]",
        ),
        (
            "ours.theirs.s3.amazonaws.com",
            "buckets = [\"ours.theirs\"]",
        ),
        ("ours.s3.s3.amazonaws.com", "buckets = [\"ours.s3\"]"),
        ("sts.s3.amazonaws.com", "buckets = [\"sts\"]"),
        (
            "ours.s3.eu-west-1.amazonaws.com",
            "regions = [\"eu-west-1\"]",
        ),
        ("rds.us-east-1.amazonaws.com", "services = [\"rds\"]"),
        ("ours.s3-website.us-east-1.amazonaws.com", ""),
        ("ours.s3.us-east-1.amazonaws.com.cn", ""),
        ("ours.s3.us-east-1.amazonaws.com:8443", ""),
        ("sts.execute-api.us-east-1.amazonaws.com", ""),
        ("sts.us-east-1.elb.amazonaws.com", ""),
        ("sts.us-east-1.amazonaws.com.example.com", ""),
    ] {
        let refusal = create_request("GET /", host, &[], "")
            .send(&authorizer)
            .err()
            .unwrap();
        assert_eq!(refusal.reason, HostNotAllowed, "{host}");
        assert!(
            refusal.remedy.unwrap_or_default().ends_with(remedy),
            "{host}"
        );
    }
}

#[test]
fn unlisted_bucket_is_refused_in_path_and_copy_source() {
    let authorizer = create_authorizer(TABLE, "");
    for (line, host, header, expected) in [
        ("GET /", S3_HOST, "A: b", None),
        ("GET /ours/a/../b//c", S3_HOST, "A: b", None),
        (
            "PUT /a",
            BUCKET_HOST,
            "X-Amz-Copy-Source: /ours/b?versionId=1",
            None,
        ),
        ("GET /theirs/a", S3_HOST, "A: b", Some(RouteNotAllowed)),
        ("GET //theirs/a", S3_HOST, "A: b", Some(RouteNotAllowed)),
        ("POST /", S3_HOST, "A: b", Some(RouteNotAllowed)),
        (
            "GET /ours/../theirs/a",
            S3_HOST,
            "A: b",
            Some(MalformedRequest),
        ),
        (
            "GET /ours//%2e%2E%2ftheirs/a",
            S3_HOST,
            "A: b",
            Some(MalformedRequest),
        ),
        (
            "PUT /a",
            BUCKET_HOST,
            "X-Amz-Copy-Source: theirs%2Fours",
            Some(RouteNotAllowed),
        ),
        (
            "PUT /a",
            BUCKET_HOST,
            "X-Amz-Copy-Source: ours/../theirs/a",
            Some(MalformedRequest),
        ),
        (
            "PUT /a",
            BUCKET_HOST,
            "X-Amz-Copy-Source: arn:aws:s3:::ours/a",
            Some(RouteNotAllowed),
        ),
        (
            "PUT /a?X-Amz-Copy-Source=theirs/a",
            BUCKET_HOST,
            "A: b",
            Some(RouteNotAllowed),
        ),
        (
            "PUT /a?x-amz-copy-source=ours/a;/../../theirs/a",
            BUCKET_HOST,
            "A: b",
            Some(MalformedRequest),
        ),
        (
            "GET /ours/a%2Fb/../../theirs/a",
            S3_HOST,
            "A: b",
            Some(MalformedRequest),
        ),
        (
            "PUT /?replication",
            BUCKET_HOST,
            "A: b",
            Some(RouteNotAllowed),
        ),
        ("GET /?session", BUCKET_HOST, "A: b", Some(RouteNotAllowed)),
    ] {
        let unsigned = Message::new(line, host, &[header], "");
        for message in [create_request(line, host, &[header], ""), unsigned] {
            assert_eq!(
                message.get_aws_refusal(&authorizer),
                expected,
                "{line} {header}"
            );
        }
    }
}

#[test]
fn credential_action_is_denied_wherever_it_is_named() {
    let authorizer = create_authorizer(TABLE, "");
    let (iam, ecr) = ("iam.amazonaws.com", "api.ecr.us-east-1.amazonaws.com");
    let artifacts = "codeartifact.us-east-1.amazonaws.com";
    let form = "Content-Type: application/x-www-form-urlencoded";
    for (line, host, header, body) in [
        ("POST /", iam, "A: b", "Action=CreateAccessKey"),
        (
            "POST /?Action=GetUser",
            iam,
            form,
            "Action=GetUser&%41ction=create%41ccessKey",
        ),
        (
            "POST /",
            iam,
            form,
            "A\0c\0t\0i\0o\0n\0=\0C\0reateAccessKey",
        ),
        ("GET /?Operation=CreateAccessKey", iam, "A: b", ""),
        (
            "POST /",
            ecr,
            "X-Amz-Target: Registry_V1.GetAuthorizationToken",
            "{}",
        ),
        (
            "POST /",
            "codepipeline.us-east-1.amazonaws.com",
            "X-Amz-Target: A.PollForJobs",
            "{}",
        ),
        ("POST /", ecr, form, "Action=GetAuthorizationToken"),
        (
            "POST /service/Registry/operation/GetAuthorizationToken",
            ecr,
            "A: b",
            "",
        ),
        (
            "POST /v1//authorization-toke%6E/?domain=a",
            artifacts,
            "A: b",
            "",
        ),
        ("POST /", STS_HOST, form, "Action=GetWebIdentityToken"),
    ] {
        let refusal = create_request(line, host, &[header], body)
            .send(&authorizer)
            .err()
            .unwrap();
        assert!(
            refusal.message.contains("is denied"),
            "{line} {body}: {refusal}"
        );
    }
    for message in [
        create_request(
            "POST /",
            iam,
            &[form],
            "Action=GetUser&UserName=CreateAccessKey",
        ),
        create_request("POST /v1/repositories", artifacts, &[], ""),
    ] {
        assert_eq!(message.get_aws_refusal(&authorizer), None);
    }
    let unsigned = Message::new(
        "POST /",
        STS_HOST,
        &[form],
        "Action=AssumeRoleWithWebIdentity",
    );
    assert_eq!(unsigned.get_aws_refusal(&authorizer), Some(RouteNotAllowed));
}

#[test]
fn access_key_id_selects_service_and_its_buckets() {
    let other = format!(
        "[service.other]\npreset = 'aws'\ntoken = {{ env = 'T' }}\nplaceholder = '{OTHER_PLACEHOLDER}'\n\
         regions = 'us-east-1'\nservices = 's3'\nbuckets = 'theirs'"
    );
    let authorizer = create_authorizer(TABLE, &other);
    for (key, path, is_permitted) in [
        (PLACEHOLDER, "GET /ours/a", true),
        (PLACEHOLDER, "GET /theirs/a", false),
        (OTHER_PLACEHOLDER, "GET /theirs/a", true),
        (OTHER_PLACEHOLDER, "GET /ours/a", false),
    ] {
        let message = Message::new(path, S3_HOST, &[], "").sign_with(key, "s3");
        let result = authorizer.authorize(&message.get_origin(), &message.head);
        assert_eq!(result.is_ok(), is_permitted, "{key} {path}");
    }
}

#[test]
fn invalid_aws_policy_names_its_key() {
    let table = format!("{TABLE}\ntoken = {{ env = 'T' }}\n");
    for (from, to, cause) in [
        ("'cn-north-1'", "'us-east'", "expected a region"),
        ("'lambda'", "'lamda'", "did you mean `lambda`?"),
        ("'ours'", "'ours/prefix'", "no path or wildcard"),
        (
            "buckets = ['ours', 'examplebucket']",
            "",
            "`buckets` is missing",
        ),
        (
            "token =",
            "role_arn = 'sandbox'\ntoken =",
            "expected a role's ARN",
        ),
        (
            "token =",
            "inject = 'bearer'\ntoken =",
            "doesn't accept this key",
        ),
        ("service.aws", "service.github", "only [service.aws]"),
        (
            "'T' }",
            "'T' }\n[allow]\ntcp = ['iam.amazonaws.com:443']",
            "belongs to service `aws`",
        ),
    ] {
        let error = table
            .replace(from, to)
            .parse::<Policy>()
            .unwrap_err()
            .to_string();
        assert!(error.contains(cause), "{error}");
    }
    let http_api =
        "[service.aws]\nhosts = 'api.example.com'\ninject = 'bearer'\ntoken = { env = 'T' }";
    assert_eq!(
        http_api.parse::<Policy>().unwrap().services[0].env,
        ["AWS_TOKEN"]
    );
}
