use serde_json::json;

use super::account::Snowflake;
use super::authorize::RequestKind;
use super::reply::LoginReply;
use super::result_parser::{ResultItem, ResultParser};
use crate::authz::head::create_without_headers;
use crate::service::Authorizer;
use crate::service::http_service::HttpService;

fn create_account(settings: &str) -> std::sync::Arc<Snowflake> {
    let policy = format!("[service.snowflake]\naccount = 'acme-a'\ntoken.env = 'T'\n{settings}");
    let authorizer = Authorizer::offline(policy.parse().unwrap()).unwrap();
    let [HttpService::Snowflake(account)] = authorizer.services() else {
        panic!("the policy has one Snowflake service")
    };
    account.clone()
}

/// The engine does not close a removed session when the sandbox ends.
#[test]
fn only_unambiguous_logout_removes_session() {
    let account = create_account("");
    for (line, expected) in [
        ("POST /session?delete=true", true),
        ("POST /session?requestId=1&delete=true&request_guid=2", true),
        ("GET /session?delete=true", false),
        ("POST /session/?delete=true", false),
        ("POST /session?DELETE=true", false),
        ("POST /session?%64elete=true", false),
        ("POST /session?a=1;delete=true", false),
        ("POST /session?delete=false&delete=true", false),
    ] {
        let (method, url) = line.split_once(' ').unwrap();
        let head = create_without_headers(&method.parse().unwrap(), &url.parse().unwrap());
        let is_logout = matches!(
            account.authorize(&head).unwrap().1,
            RequestKind::Logout { .. }
        );
        assert_eq!(is_logout, expected, "{line}");
    }
}

fn parse_items(reply: &serde_json::Value) -> Vec<ResultItem> {
    let mut items = Vec::new();
    let mut parser = ResultParser::default();
    for chunk in reply.to_string().as_bytes().chunks(3) {
        let pushed = parser.push(chunk, &mut Vec::new(), |item, _| {
            items.push(item);
            Ok(())
        });
        pushed.unwrap();
    }
    items
}

#[test]
fn only_chunk_list_yields_urls() {
    let decoy = json!({ "chunks": [{ "url": "https://decoy.test/" }] });
    let reply = json!({
        "chunks": decoy["chunks"],
        "data": {
            "rowset": [[decoy.to_string(), decoy]],
            "other": { "data": decoy },
            "chunks": [{ "url": "https://real.test/0?s=1", "rowCount": 1 }, { "url": "http://plain.test/" }],
        },
    });
    let items = parse_items(&reply);
    assert!(
        matches!(&items[..], [ResultItem::Chunk(_, url), ResultItem::ChunksEnd] if url == "https://real.test/0?s=1")
    );
}

#[test]
fn unlisted_stage_is_named_on_every_cloud() {
    for (info, prefix) in [
        (
            json!({ "locationType": "S3", "location": "b/p/", "region": "eu-west-1" }),
            "https://b.s3.amazonaws.com/p/",
        ),
        (
            json!({ "locationType": "GCS", "location": "b/p/" }),
            "https://storage.googleapis.com/b/p/",
        ),
        (
            json!({ "locationType": "AZURE", "location": "c/p/", "storageAccount": "a", "endPoint": "blob.core.windows.net" }),
            "https://a.blob.core.windows.net/c/p/",
        ),
    ] {
        let [ResultItem::Stage(stage, _)] =
            &parse_items(&json!({ "data": { "stageInfo": info } }))[..]
        else {
            panic!("no stage")
        };
        let refusal = create_account("").check_stage(stage).unwrap_err();
        assert!(refusal.message.contains(prefix));
        assert_eq!(
            create_account(&format!("stages = [{prefix:?}]")).check_stage(stage),
            Ok(())
        );
    }
}

#[test]
fn stage_advice_names_only_account_prefix_of_internal_stage() {
    let listed = "stages = 'https://sfc-a-stage.s3.amazonaws.com/ab-s/stages/1/'";
    let s3 = |location: &str| json!({ "locationType": "S3", "location": location });
    let with_host = |mut info: serde_json::Value, host: &str| {
        info["endPoint"] = host.into();
        info
    };
    let azure = json!({ "locationType": "AZURE", "location": "stageszz1/", "storageAccount": "absfcb1stg" });
    let gcs = json!({ "locationType": "GCS", "location": "gcpus-ab-stage/tables/9/" });
    for (info, expected) in [
        (
            s3("sfc-a-stage/ab-s/users/2/"),
            r#"["https://sfc-a-stage.s3.amazonaws.com/ab-s/"]"#,
        ),
        (
            with_host(
                s3("sfc-a-stage/ab-s/stages/2/"),
                "s3-fips.us-east-1.amazonaws.com",
            ),
            r#"["https://sfc-a-stage.s3-fips.us-east-1.amazonaws.com/ab-s/"]"#,
        ),
        (
            azure.clone(),
            r#"["https://absfcb1stg.blob.core.windows.net/"]"#,
        ),
        (
            gcs.clone(),
            r#"["https://storage.googleapis.com/gcpus-ab-stage/", "https://gcpus-ab-stage.storage.googleapis.com/"]"#,
        ),
        (s3("sfc-a-stage/other-s/stages/2/"), ""),
        (s3("sfc-a-stage/stages/2/"), ""),
        (s3("sfc-a-stage/../stages/2/"), ""),
        (s3("theirs/ab-s/stages/2/"), ""),
        (
            with_host(s3("sfc-a-stage/ab-s/stages/2/"), "s3.theirs.test"),
            "",
        ),
        (
            with_host(
                s3("sfc-a-stage/ab-s/stages/2/"),
                "s3.theirs.test/.amazonaws.com",
            ),
            "",
        ),
        (with_host(azure, "blob.core.theirs.test"), ""),
        (with_host(gcs, "storage.theirs.test"), ""),
    ] {
        let items = parse_items(&json!({ "data": { "stageInfo": info } }));
        let [ResultItem::Stage(stage, _)] = &items[..] else {
            panic!("no stage")
        };
        let refusal = create_account(listed).check_stage(stage).unwrap_err();
        let remedy = refusal.remedy.unwrap_or_default();
        let urls = remedy.trim_start_matches("[service.snowflake] stages = ");
        assert_eq!(urls, expected, "{info}");
    }
}

#[test]
fn login_reply_keeps_no_token() {
    let reply = json!({ "data": { "token": "s", "masterToken": "m", "idToken": "1", "mfaToken": "2", "remMeToken": "3", "sessionId": 7 } });
    let parsed = LoginReply::parse(reply.to_string().as_bytes()).unwrap();
    assert_eq!(parsed.get_session().tokens, ["s"]);
    assert_eq!(parsed.get_session().masters, ["m"]);
    assert_eq!(
        serde_json::from_slice::<serde_json::Value>(
            &parsed.into_sealed_body(|token| format!("<{token}>"))
        )
        .unwrap(),
        json!({ "data": { "token": "<s>", "masterToken": "<m>", "idToken": null, "mfaToken": null, "remMeToken": null, "sessionId": 7 } })
    );
}
