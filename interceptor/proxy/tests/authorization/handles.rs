//! Handles, from the response that issues them to the request that uses them.

use interceptor_proxy::service::HandlerOutput;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use serde_json::Value;

use super::snowflake::{JSON, LOGIN};
use super::*;

const QUERY: &str = "POST /queries/v1/query-request";
const AZURE_HOST: &str = "acme.blob.core.windows.net";
const GCS_HOST: &str = "storage.googleapis.com";

fn get_config() -> ProptestConfig {
    ProptestConfig {
        rng_seed: RngSeed::Fixed(11),
        failure_persistence: None,
        ..ProptestConfig::with_cases(300)
    }
}

fn create_stage_authorizer() -> Authorizer {
    snowflake::create_account_authorizer(&format!(
        "stages = ['https://{AZURE_HOST}/ours/', 'https://{GCS_HOST}/ours/']"
    ))
}

/// Returns what the sandbox gets of `response`, the 200 response to `line` in pieces of
/// `piece_bytes`, and whether the handler accepted all of it.
fn rewrite_response(
    authorizer: &Authorizer,
    line: &str,
    response: &[u8],
    piece_bytes: usize,
) -> (String, bool) {
    let body = r#"{"data":{"TOKEN":"<P>","AUTHENTICATOR":"OAUTH"}}"#;
    let message = snowflake::create_request(line, &[JSON], if line == LOGIN { body } else { "" });
    let Ok(Authorization::Pending(mut pending)) =
        authorizer.authorize(&message.get_origin(), &message.head)
    else {
        panic!("the body of {line} is inspected")
    };
    pending.inspector.push(message.body.clone().into());
    while pending.inspector.process_chunk().unwrap() {}
    let request = pending.finish(&message.head).unwrap();
    let mut handler = authorizer.create_response_handler(&request).unwrap();
    let mut output = HandlerOutput::default();
    let result = (response.chunks(piece_bytes))
        .try_for_each(|piece| handler.process_chunk(piece, &mut output))
        .and_then(|()| handler.finish(&mut output));
    (String::from_utf8_lossy(&output.body).into(), result.is_ok())
}

fn create_stage(cloud: &str, secret: &str) -> Value {
    let credentials = match cloud {
        "AZURE" => json!({ "AZURE_SAS_TOKEN": format!("?sv=1&sig={secret}&sp=r") }),
        _ => json!({ "GCS_ACCESS_TOKEN": secret }),
    };
    json!({ "creds": credentials, "locationType": cloud, "location": "ours/a/", "storageAccount": "acme" })
}

/// Values that resemble the JSON around them.
fn generate_filler() -> impl Strategy<Value = Value> {
    let text = prop::collection::vec(
        select(&["\"", "\\", "}", "]", "{", ",", "é", "stageInfo", "creds"][..]),
        0..5,
    );
    let text = text.prop_map(|parts| Value::from(parts.concat()));
    text.prop_recursive(3, 12, 3, |inner| {
        let key = select(&["data", "stageInfo", "creds", "GCS_ACCESS_TOKEN", "a"][..]);
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..3).prop_map(Value::from),
            prop::collection::vec((key, inner), 0..3).prop_map(Value::from_iter),
        ]
    })
}

/// Returns `text` with each `index_step`th letter as a JSON escape.
fn escape_letters(text: &str, index_step: usize) -> String {
    let escape = |(index, letter): (usize, char)| match letter.is_ascii_uppercase() {
        true if index % index_step == 0 => format!("\\u{:04x}", letter as u32),
        _ => letter.to_string(),
    };
    text.chars().enumerate().map(escape).collect()
}

#[test]
fn stage_secret_never_reaches_the_sandbox_and_nothing_else_changes() {
    let authorizer = create_stage_authorizer();
    let cases = (
        (
            select(&["AZURE", "GCS"][..]),
            "[0-9]{24}",
            generate_filler(),
        ),
        (
            any::<bool>(),
            1..9_usize,
            1..200_usize,
            any::<prop::sample::Index>(),
        ),
    );
    proptest!(get_config(), |(((cloud, secret, filler), (is_pretty, index_step, piece_bytes, cut)) in cases)| {
        let mut stage = create_stage(cloud, &secret);
        stage["other"] = filler.clone();
        let mut expected = json!({
            "a": filler, "data": { "rowset": filler, "stageInfo": stage, "uploadInfo": stage },
        });
        let text = if is_pretty { format!("{expected:#}") } else { expected.to_string() };
        let text = escape_letters(&text, index_step);

        let (output, is_accepted) = rewrite_response(&authorizer, QUERY, text.as_bytes(), piece_bytes);
        prop_assert!(is_accepted && !output.contains(&secret), "{output}");
        let mut actual: Value = serde_json::from_str(&output).unwrap();
        for key in ["stageInfo", "uploadInfo"] {
            expected["data"][key]["creds"].take();
            prop_assert!(actual["data"][key]["creds"].take().to_string().contains("handle_"));
        }
        prop_assert_eq!(actual, expected);

        let truncated = &text.as_bytes()[..cut.index(text.len())];
        let (output, _) = rewrite_response(&authorizer, QUERY, truncated, piece_bytes);
        prop_assert!(!output.contains(&secret[..8]), "{output}");
    });
}

/// Returns requests that use a handle, each with the text that its secret is sent in. They have
/// `<N>` in each part that may hold other text.
fn list_handle_requests(authorizer: &Authorizer) -> Vec<(String, String, Vec<String>)> {
    let issue = |line, response: Value| -> Value {
        let (output, _) = rewrite_response(authorizer, line, response.to_string().as_bytes(), 7);
        serde_json::from_str::<Value>(&output).unwrap()["data"].take()
    };
    let session = issue(
        LOGIN,
        json!({ "data": { "token": "SESSION1", "masterToken": "MASTER1" } }),
    );
    let [token, master] = ["token", "masterToken"].map(|key| session[key].as_str().unwrap());
    let [azure, gcs] =
        [("AZURE", "AZURE_SAS_TOKEN"), ("GCS", "GCS_ACCESS_TOKEN")].map(|(cloud, key)| {
            let data = issue(
                QUERY,
                json!({ "data": { "stageInfo": create_stage(cloud, "STAGE1") } }),
            );
            data["stageInfo"]["creds"][key].as_str().unwrap().to_owned()
        });
    let signature = azure.split(['=', '&']).nth(3).unwrap();
    let account = snowflake::ACCOUNT_HOST;
    let format_request = |line: &str, host, authorization: &str, old_token: &str| {
        format!(
            "{line} HTTP/1.1\nHost: {host}\n{authorization}{JSON}\nX-Note: <N>\n\n\
             {{\"requestType\":\"RENEW\",\"oldSessionToken\":\"{old_token}\",\"note\":\"<N>\"}}"
        )
    };
    let format_session = |token| format!("Authorization: Snowflake Token=\"{token}\"\n");
    let format_sent = |token| format!("authorization: Snowflake Token=\"{token}\"\n");
    vec![
        (
            token.into(),
            format_request(
                &format!("{QUERY}?a=<N>"),
                account,
                &format_session(token),
                "<N>",
            ),
            vec![format_sent("SESSION1")],
        ),
        (
            token.into(),
            format_request(
                "POST /session/token-request?a=<N>",
                account,
                &format_session(master),
                token,
            ),
            vec![
                format_sent("MASTER1"),
                "\"oldSessionToken\":\"SESSION1\"".into(),
            ],
        ),
        (
            signature.into(),
            format_request(
                &format!("PUT /ours/a<N>{azure}&a=<N>"),
                AZURE_HOST,
                "",
                "<N>",
            ),
            vec!["?sv=1&sig=STAGE1&sp=r&".into()],
        ),
        (
            gcs.clone(),
            format_request(
                "PUT /ours/a<N>?a=<N>",
                GCS_HOST,
                &format!("Authorization: Bearer {gcs}\n"),
                "<N>",
            ),
            vec!["authorization: Bearer STAGE1\n".into()],
        ),
    ]
}

#[test]
fn handle_secret_is_sent_only_in_its_field() {
    let authorizer = create_stage_authorizer();
    let requests = list_handle_requests(&authorizer);
    let sent_count = std::cell::Cell::new(0);
    let fragment = select(&["<H>", "a", "&", ";", "sig=", "%", ",", "=", "/"][..]);
    let cases = (
        0..requests.len(),
        0..5_usize,
        prop::collection::vec(fragment, 0..4),
    );
    proptest!(get_config(), |((index, note_index, fragments) in cases)| {
        let (handle, template, fields) = &requests[index];
        let note_index = note_index % template.matches("<N>").count();
        let note = fragments.concat().replace("<H>", handle);
        let mut text = String::new();
        for (index, part) in template.split("<N>").enumerate() {
            text.extend([part, if index == note_index { &note } else { "" }]);
        }
        match Message::parse(&text).forward(&authorizer) {
            Ok(sent) => {
                let mut rest = sent.format_text();
                for field in fields {
                    prop_assert!(rest.contains(field), "{rest}");
                    rest = rest.replacen(field, "", 1);
                }
                for forbidden in ["SESSION1", "MASTER1", "STAGE1", SECRET, "handle_"] {
                    prop_assert!(!rest.contains(forbidden), "{rest}");
                }
                sent_count.set(sent_count.get() + 1);
            }
            Err(refusal) if fragments.contains(&"<H>") => {
                prop_assert_eq!(refusal.reason, Reason::PlaceholderMisuse);
            }
            Err(refusal) => prop_assert!(!note.is_empty(), "{refusal}"),
        }
    });
    assert!(sent_count.get() > 100, "{}", sent_count.get());
}

#[test]
fn presigned_url_signature_is_sealed_and_injected() {
    let authorizer = create_stage_authorizer();
    let format_target = |name: &str, value: &str| format!("/ours/a/f?Expires=1&{name}={value}");
    for name in ["X-Goog-Signature", "Signature"] {
        let url = format!("https://{GCS_HOST}{}", format_target(name, "STAGE1%2B"));
        let stage = json!({ "locationType": "GCS", "location": "ours/a/", "presignedUrl": url });
        let response = json!({ "data": { "presignedUrls": [null, "", url], "stageInfo": stage } });
        let (output, is_accepted) =
            rewrite_response(&authorizer, QUERY, response.to_string().as_bytes(), 7);
        assert!(is_accepted && !output.contains("STAGE1"), "{output}");

        let data = serde_json::from_str::<Value>(&output).unwrap()["data"].take();
        for url in [
            &data["presignedUrls"][2],
            &data["stageInfo"]["presignedUrl"],
        ] {
            let (_, target) = url.as_str().unwrap().split_once(GCS_HOST).unwrap();
            let forward =
                |host| Message::new(&format!("GET {target}"), host, &[], "").forward(&authorizer);
            let sent = forward(GCS_HOST).unwrap().format_text();
            assert!(sent.contains(&format_target(name, "STAGE1%2B")), "{sent}");
            let reason = forward(AZURE_HOST).err().map(|refusal| refusal.reason);
            assert_eq!(reason, Some(Reason::PlaceholderMisuse));
        }
    }
}
