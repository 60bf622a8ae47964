//! The credentials that Snowflake issues reach a sandbox only as handles.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;

use http::Method;
use interceptor_tests::snowflake::*;
use interceptor_tests::*;
use memchr::memmem;
use serde_json::{Value, json};

const QUERY: &str = "/queries/v1/query-request";
const AZURE_HOST: &str = "acme.blob.core.windows.net";
const OTHER_AZURE_HOST: &str = "other.blob.core.windows.net";
const GCS_HOST: &str = "storage.googleapis.com";
/// The part of the SAS signature that is the same with and without percent-encoding.
const AZURE_SECRET: &str = "c3RhZ2Utc2lnbmF0dXJlLW9mLXRoZS1tb2Nr";
const GCS_SECRET: &str = "ya29.downscoped-token-of-the-mock";
const SESSION_TOKEN: &str = "ver:3-hint:0001-session+token/of/the+mock==";
const MASTER_TOKEN: &str = "ver:3-hint:0002-master+token/of/the+mock==";
/// The length of the prefix that all handles of one sandbox share.
const PREFIX_LENGTH: usize = 72;

fn create_stage(cloud: &str) -> Value {
    let sas_token = format!(
        "?sv=2020-08-04&spr=https&se=2099-01-01T00%3A00%3A00Z&sr=c&sig={AZURE_SECRET}%2B%2F%3D&sp=rwl"
    );
    let (end_point, credentials) = match cloud {
        "AZURE" => (
            Some("blob.core.windows.net"),
            json!({"AZURE_SAS_TOKEN": sas_token}),
        ),
        _ => (None, json!({"GCS_ACCESS_TOKEN": GCS_SECRET})),
    };
    json!({"creds": credentials, "locationType": cloud, "location": "ours/stage/", "region": "west",
           "path": "ours/", "storageAccount": "acme", "endPoint": end_point, "isClientSideEncrypted": true})
}

/// Starts an object store that accepts only the real credentials, and echoes them under `/echo`.
fn start_object_store(env: &TestEnv) -> MockServer {
    MockServer::tls(env, &[AZURE_HOST, OTHER_AZURE_HOST, GCS_HOST]).respond_with(|request| {
        let is_azure = request.query("sig") == Some(format!("{AZURE_SECRET}+/="));
        let is_gcs = request.header("authorization") == Some(&format!("Bearer {GCS_SECRET}"));
        if !is_azure && !is_gcs {
            text(403, "invalid credential")
        } else if request.path().ends_with("/echo") {
            text(400, format!("{request:?}"))
        } else if request.method == Method::PUT {
            text(if is_azure { 201 } else { 200 }, "")
        } else if request.path().ends_with("/stored") {
            // Drivers store this encoding with each blob.
            let mut response = text(200, "contents");
            (response.headers_mut()).insert("content-encoding", "utf-8".parse().unwrap());
            response
        } else {
            text(404, "")
        }
    })
}

fn write_stage_policy(env: &TestEnv, mock: &Snowflake, store: &MockServer) -> std::path::PathBuf {
    let stages =
        [AZURE_HOST, OTHER_AZURE_HOST, GCS_HOST].map(|host| format!("https://{host}/ours/"));
    let service = format_service_table(env, ACCOUNT, &format!("stages = {stages:?}"));
    env.write_policy(&service, &[&mock.server, store])
}

/// Returns those of `needles` that are in the resident, writable memory of the process `pid`.
fn search_memory<'n>(pid: u32, needles: &[&'n str]) -> BTreeSet<&'n str> {
    const BLOCK_BYTES: u64 = 1 << 20;
    let memory = File::open(format!("/proc/{pid}/mem")).unwrap();
    let mappings = fs::read_to_string(format!("/proc/{pid}/smaps")).unwrap();
    let (mut found, mut range) = (BTreeSet::new(), 0..0);
    let mut block = vec![0; BLOCK_BYTES as usize + 4096];
    for line in mappings.lines() {
        let fields: Vec<_> = line.split_whitespace().collect();
        if let Some((start, end)) = fields[0].split_once('-') {
            let [start, end] = [start, end].map(|it| u64::from_str_radix(it, 16).unwrap());
            range = if fields[1].starts_with("rw") {
                start..end
            } else {
                0..0
            };
        } else if fields[0] == "Rss:" && fields[1] != "0" {
            for offset in range.clone().step_by(BLOCK_BYTES as usize) {
                let length = block.len().min((range.end - offset) as usize);
                // The process may have unmapped the range by now.
                let length = memory.read_at(&mut block[..length], offset).unwrap_or(0);
                found.extend(search_bytes(&block[..length], needles));
            }
        }
    }
    found
}

fn search_bytes<'n>(bytes: &[u8], needles: &[&'n str]) -> BTreeSet<&'n str> {
    let is_present = |needle: &&str| memmem::find(bytes, needle.as_bytes()).is_some();
    needles.iter().copied().filter(is_present).collect()
}

/// Returns those of `needles` that are in a regular file under `directory`.
fn search_files<'n>(directory: &Path, needles: &[&'n str]) -> BTreeSet<&'n str> {
    let mut found = BTreeSet::new();
    for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
        let (path, file_type) = (entry.path(), entry.file_type().unwrap());
        if file_type.is_dir() {
            found.extend(search_files(&path, needles));
        } else if file_type.is_file() {
            found.extend(search_bytes(&fs::read(path).unwrap_or_default(), needles));
        }
    }
    found
}

/// Runs `driver` through a login, a query, a renewal and an upload, and searches it for secrets
/// while its last query runs.
fn assert_driver_holds_no_secret(driver: Driver) {
    const FILE_CONTENTS: &str = "the contents of the uploaded file";
    let env = TestEnv::new();
    let (mock, store, engine) = (
        Snowflake::start(&env),
        start_object_store(&env),
        Engine::start(&env),
    );
    let policy = write_stage_policy(&env, &mock, &store);
    for cloud in ["AZURE", "GCS"] {
        mock.set_stage(create_stage(cloud));
        let sandbox = engine.create_sandbox(&policy);
        let handle = RawDriver::logged_in(&sandbox).session["token"].clone();
        let handle_prefix = &handle.as_str().unwrap()[..PREFIX_LENGTH];
        let file = sandbox.home().join(format!("{cloud}.csv"));
        fs::write(&file, FILE_CONTENTS).unwrap();
        let (put, wait) = (
            format!("PUT file://{} @~", file.display()),
            format!("SELECT SYSTEM$WAIT(600) -- {cloud}"),
        );
        let steps = [
            "SELECT 1",
            "CALL EXPIRE_SESSION_TOKEN()",
            "SELECT 2",
            &put,
            &wait,
        ];
        let mut process = driver.command(&env, &sandbox, &steps).spawn_captured();
        process.wait_until("the last query", |_| {
            (mock.requests_to(QUERY).iter()).any(|request| request.json()["sqlText"] == wait)
        });
        assert_eq!(mock.sessions().last().unwrap().renewals, 1);
        let is_upload = |request: &RecordedRequest| {
            request.method == Method::PUT && request.path().ends_with(&format!("{cloud}.csv"))
        };
        let upload = store.requests().into_iter().find(is_upload);
        let upload = format!(
            "{:?}",
            upload.unwrap_or_else(|| panic!("{:?}", store.requests()))
        );
        assert!(upload.contains(AZURE_SECRET) || upload.contains(GCS_SECRET));

        let issued_tokens = mock.list_issued_tokens();
        let placeholder = sandbox.env("SNOWFLAKE_TOKEN");
        let controls = [handle_prefix, placeholder, FILE_CONTENTS];
        let mut needles = vec![TOKEN, LONG_LIVED_TOKEN, AZURE_SECRET, GCS_SECRET];
        needles.extend(issued_tokens.iter().map(String::as_str).chain(controls));
        let environment = fs::read(format!("/proc/{}/environ", process.id())).unwrap();
        let mut in_files = search_files(sandbox.home(), &needles);
        in_files.extend(search_files(sandbox.kit(), &needles));
        // The control of each search is what the driver has in place of a secret.
        for (mut found, control) in [
            (search_memory(process.id(), &needles), handle_prefix),
            (search_bytes(&environment, &needles), placeholder),
            (in_files, FILE_CONTENTS),
        ] {
            assert!(found.contains(control), "{control} was not found");
            found.retain(|needle| !controls.contains(needle));
            assert!(found.is_empty(), "{driver:?} on {cloud} has {found:?}");
        }
    }
}

macro_rules! for_each_driver {
    ($($name:ident: $driver:expr),*) => {$(
        mod $name {
            use super::*;

            #[test]
            fn driver_holds_no_issued_secret() {
                assert_driver_holds_no_secret($driver);
            }
        }
    )*};
}

for_each_driver!(python3: Driver::Python3, python4: Driver::Python4, python5: Driver::Python5, node: Driver::Node, go: Driver::Go);

#[test]
fn session_handle_works_only_in_its_field_at_its_account() {
    let env = TestEnv::new();
    let (mock, other_account) = (
        Snowflake::start(&env),
        Snowflake::for_account(&env, "other"),
    );
    let site = MockServer::tls(&env, &["site.example.com"]).respond_with(|_| text(200, ""));
    let tables = "[service.other]\npreset = 'snowflake'\naccount = 'other'\ntoken.file = 'alice.token'\n\
                  [allow]\nhosts = ['site.example.com']";
    let servers = [&mock.server, &other_account.server, &site];
    let policy = env.write_policy(&format_service_table(&env, ACCOUNT, tables), &servers);
    let engine = Engine::start(&env);
    let sandbox = engine.create_sandbox(&policy);
    let mut driver = RawDriver::logged_in(&sandbox);
    assert_eq!(driver.select("SELECT 1"), "1");

    let handle = driver.session["token"].as_str().unwrap().to_owned();
    let header = format!("Snowflake Token=\"{handle}\"");
    (driver.query(&format!("SELECT '{handle}'"))).assert_refused("placeholder_misuse");
    for (host, name, value) in [
        (HOST, "authorization", &format!("Bearer {handle}")),
        (HOST, "x-note", &header),
        ("other.snowflakecomputing.com", "authorization", &header),
        ("site.example.com", "authorization", &header),
    ] {
        let reply = sandbox
            .http1(host)
            .call("POST", QUERY, &[(name, value)], "{}");
        reply.assert_refused("placeholder_misuse");
    }
    assert_eq!(mock.requests_to(QUERY).len(), 1);
    assert!(other_account.requests().is_empty() && site.requests().is_empty());
}

#[test]
fn stage_handle_works_only_at_its_host_until_revocation() {
    let env = TestEnv::new();
    let (mock, store) = (Snowflake::start(&env), start_object_store(&env));
    let mut engine = Engine::start(&env);
    let sandbox = engine.create_sandbox(&write_stage_policy(&env, &mock, &store));
    let get_credential = |cloud, key: &str| {
        mock.set_stage(create_stage(cloud));
        let reply = RawDriver::logged_in(&sandbox)
            .query("PUT file:///a @~")
            .json();
        reply["data"]["stageInfo"]["creds"][key]
            .as_str()
            .unwrap()
            .to_owned()
    };
    let sas_token = get_credential("AZURE", "AZURE_SAS_TOKEN");
    let bearer = format!("Bearer {}", get_credential("GCS", "GCS_ACCESS_TOKEN"));
    engine.kill();
    engine.restart();

    let with_sas = |host, path: &str| sandbox.http1(host).get(&format!("{path}{sas_token}"));
    let with_bearer =
        |host, path| (sandbox.http1(host)).call("GET", path, &[("authorization", &bearer)], "");
    assert_eq!(with_sas(AZURE_HOST, "/ours/stored").text(), "contents");
    assert_eq!(with_bearer(GCS_HOST, "/ours/stored").text(), "contents");
    let event = engine.audit().wait_for(|event| event["host"] == AZURE_HOST);
    assert_eq!(event["decision"], "injected");

    with_sas(OTHER_AZURE_HOST, "/ours/stored").assert_refused("placeholder_misuse");
    with_bearer(AZURE_HOST, "/ours/stored").assert_refused("placeholder_misuse");
    let other_parameter = format!("/ours/stored{}", sas_token.replace("sig=", "note="));
    (sandbox.http1(AZURE_HOST).get(&other_parameter)).assert_refused("placeholder_misuse");
    with_sas(AZURE_HOST, "/theirs/stored").assert_refused("route_not_allowed");
    assert_eq!(store.requests().len(), 2);
    with_sas(AZURE_HOST, "/ours/echo").assert_refused("secret_reflected");
    with_bearer(GCS_HOST, "/ours/echo").assert_refused("secret_reflected");

    fs::remove_file(env.path("alice.token")).unwrap();
    wait_until("the revocation", || mock.open_session_count() == 0);
    engine.wait_for_proxy_updates();
    env.write("alice.token", TOKEN);
    wait_until("a login", || {
        let mut driver = RawDriver::connect(&sandbox);
        driver
            .log_in("", &login_body(&driver.placeholder))
            .text()
            .contains("masterToken")
    });
    with_bearer(GCS_HOST, "/ours/stored").assert_refused("foreign_credential");
}

/// Starts an account whose logins and renewals return constant tokens, and that handles any other
/// request with `respond`.
fn start_scripted_account<'e>(
    env: &'e TestEnv,
    respond: fn(RecordedRequest) -> http::Response<Body>,
) -> (MockServer, Engine<'e>, Sandbox) {
    let account = MockServer::tls(env, &[HOST]).respond_with(move |request| {
        let token_key = match request.path() {
            "/session/v1/login-request" => "token",
            "/session/token-request" => "sessionToken",
            _ => return respond(request),
        };
        let mut data = json!({token_key: SESSION_TOKEN, "masterToken": MASTER_TOKEN});
        if request.query("repeat").is_some() {
            data["note"] = json!(SESSION_TOKEN);
        }
        json(200, &json!({"success": true, "data": data}))
    });
    let engine = Engine::start(env);
    let policy = env.write_policy(&format_service_table(env, ACCOUNT, ""), &[&account]);
    let sandbox = engine.create_sandbox(&policy);
    (account, engine, sandbox)
}

#[test]
fn session_token_is_withheld_wherever_a_response_repeats_it() {
    let env = TestEnv::new();
    let (_account, mut engine, sandbox) = start_scripted_account(&env, |request| {
        let value = match request.query("echo").as_deref() {
            Some("header") => request.header("authorization").unwrap(),
            Some("master") => MASTER_TOKEN,
            _ => &SESSION_TOKEN[..SESSION_TOKEN.len() - 1],
        };
        json(
            200,
            &json!({"success": true, "data": {"rowset": [[value]]}}),
        )
    });
    let mut driver = RawDriver::connect(&sandbox);
    (driver.log_in("?repeat", &login_body(&driver.placeholder))).assert_refused("secret_reflected");

    let mut driver = RawDriver::logged_in(&sandbox);
    let renewal = driver.renew("RENEW");
    assert_eq!(renewal.json()["success"], true);
    assert!(!renewal.text().contains("of/the+mock"));
    assert!(SESSION_TOKEN.starts_with(&driver.select("SELECT 1")));
    let echo = |driver: &mut RawDriver, what: &str| {
        let reply = driver.post_with("token", &format!("{QUERY}?echo={what}"), &json!({}));
        reply.assert_refused("secret_reflected");
    };
    echo(&mut driver, "master");

    engine.kill();
    engine.restart();
    driver.client = sandbox.http1(HOST);
    echo(&mut driver, "header");
}

#[test]
fn unreadable_query_response_is_withheld() {
    let env = TestEnv::new();
    let (_account, _engine, sandbox) = start_scripted_account(&env, |request| {
        let body = json!({"data": {"stageInfo": {"creds": {"GCS_ACCESS_TOKEN": GCS_SECRET}}}});
        let body = body.to_string();
        match request.query("fault").as_deref().unwrap_or_default() {
            "range" => text(206, GCS_SECRET),
            "syntax" => text(200, body.replace("\"data\":", "data:")),
            "truncation" => text(200, body.replace("}}}}", "")),
            "signature" => text(200, body.replace("GCS_ACCESS", "AZURE_SAS")),
            "page" => text(503, "<html>Service Unavailable</html>"),
            _ => text(200, body),
        }
    });
    let mut driver = RawDriver::logged_in(&sandbox);
    let mut query =
        |fault| driver.post_with("token", &format!("{QUERY}?fault={fault}"), &json!({}));
    for fault in ["range", "syntax", "truncation", "signature"] {
        let reply = query(fault);
        reply.assert_refused("upstream_unreachable");
        assert!(!reply.text().contains(GCS_SECRET));
    }
    assert!(
        query("none")
            .text()
            .contains("\"GCS_ACCESS_TOKEN\":\"handle_")
    );
    assert_eq!(query("page").text(), "<html>Service Unavailable</html>");
}

#[test]
fn state_directory_has_no_session_token() {
    let env = TestEnv::new();
    let (mock, engine, sandbox) = start_fixture(&env, "");
    RawDriver::logged_in(&sandbox);
    let tokens = mock.list_issued_tokens();
    let needles = [&*tokens[0], &tokens[1], "masters"];
    let assert_only_key_is_found = || {
        let found = search_files(&engine.state_dir(), &needles);
        assert_eq!(found, BTreeSet::from(["masters"]));
    };
    assert_only_key_is_found();
    mock.set_logout_unavailable(true);
    engine.detach(&sandbox, &[]);
    assert_only_key_is_found();
}

#[test]
fn session_from_earlier_release_works_and_renews_to_handles() {
    let env = TestEnv::new();
    let (mock, mut engine, sandbox) = start_fixture(&env, "");
    RawDriver::logged_in(&sandbox);
    engine.kill();
    let session = mock.sessions().remove(0);
    let path = (engine.state_dir()).join(format!("sandboxes/{}.json", sandbox.id()));
    let mut record: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    let stored = record["content"]["live"]["sandbox"]
        .as_object_mut()
        .unwrap();
    stored.retain(|key, _| ["authority", "placeholders", "granted"].contains(&key.as_str()));
    let sessions = json!([{"tokens": [session.token], "masters": [session.master_token]}]);
    stored.insert("sessions".into(), sessions);
    fs::write(&path, record.to_string()).unwrap();
    engine.restart();

    let mut driver = RawDriver {
        session: json!({"token": session.token, "masterToken": session.master_token}),
        ..RawDriver::connect(&sandbox)
    };
    assert_eq!(driver.select("SELECT 1"), "1");
    assert_eq!(driver.renew("RENEW").json()["success"], true);
    assert!(
        driver.session["token"]
            .as_str()
            .unwrap()
            .starts_with("handle_")
    );
    assert_eq!(driver.select("SELECT 2"), "2");
    engine.detach(&sandbox, &[]);
    wait_until("the session to close", || mock.open_session_count() == 0);
}
