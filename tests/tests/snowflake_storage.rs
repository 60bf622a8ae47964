//! A sandbox can access cloud storage only for its own results and its listed stages.

use http::Uri;
use interceptor_tests::snowflake::sql::{CHUNK_KEY, CHUNK_KEY_HEADER, ROW_BYTES};
use interceptor_tests::snowflake::*;
use interceptor_tests::*;
use serde_json::json;

const KEY_HEADERS: [(&str, &str); 1] = [(CHUNK_KEY_HEADER, CHUNK_KEY)];
const MIB: usize = 1 << 20;

/// Runs `SELECT * FROM CHUNKS(…)`, and returns the path and query of each chunk's URL.
fn query_chunk_targets(driver: &mut RawDriver, [inline, chunks, rows]: [usize; 3]) -> Vec<String> {
    let reply = driver
        .query(&format!("SELECT * FROM CHUNKS({inline}, {chunks}, {rows})"))
        .json();
    let target = |chunk: &serde_json::Value| {
        let url: Uri = chunk["url"].as_str().unwrap().parse().unwrap();
        url.path_and_query().unwrap().to_string()
    };
    reply["data"]["chunks"]
        .as_array()
        .unwrap()
        .iter()
        .map(target)
        .collect()
}

#[test]
fn storage_allows_only_own_result_urls() {
    let env = TestEnv::new();
    let (mock, engine, sandbox) = start_fixture(&env, "");
    let neighbor = engine.create_sandbox(&mock.write_policy(&env, ""));
    let neighbor_target =
        query_chunk_targets(&mut RawDriver::logged_in(&neighbor), [1, 1, 2]).remove(0);
    assert_eq!(sandbox.resolve(STORAGE_HOST), Some(REFUSED_ADDRESS));

    let mut driver = RawDriver::logged_in(&sandbox);
    let own_target = query_chunk_targets(&mut driver, [1, 1, 2]).remove(0);
    let url_in_row = format!("https://{STORAGE_HOST}/in-a-row");
    assert_eq!(driver.select(&format!("SELECT '{url_in_row}'")), url_in_row);
    driver.select(&format!(
        r#"SELECT '"]],"chunks":[{{"url":"{url_in_row}"}}]'"#
    ));

    for (method, target, body) in [
        ("GET", "/in-a-row", ""),
        ("GET", "/", ""),
        ("GET", &neighbor_target, ""),
        ("GET", &format!("{own_target}&carried=out"), ""),
        ("GET", own_target.split('?').next().unwrap(), ""),
        ("PUT", &own_target, "carried out"),
    ] {
        let reply = sandbox
            .http1(STORAGE_HOST)
            .call(method, target, &KEY_HEADERS, body);
        reply.assert_refused("route_not_allowed");
    }
    let bearer = format!("Bearer {}", driver.placeholder);
    let reply = sandbox.http1(STORAGE_HOST).call(
        "GET",
        &own_target,
        &[KEY_HEADERS[0], ("authorization", &bearer)],
        "",
    );
    reply.assert_refused("placeholder_misuse");
    assert!(mock.storage.requests().is_empty());

    let reply = sandbox
        .http1(STORAGE_HOST)
        .call("GET", &own_target, &KEY_HEADERS, "");
    assert_eq!((reply.status, reply.body.len()), (200, 2 * ROW_BYTES - 1));
    assert_eq!(mock.storage.requests()[0].header("authorization"), None);
}

#[test]
fn result_url_expires_after_lifetime() {
    let env = TestEnv::new();
    let (_mock, _engine, sandbox) = start_fixture(&env, "[limits]\nresult_url_lifetime = \"2s\"");
    let mut driver = RawDriver::logged_in(&sandbox);
    let fetch = |target: &str| {
        let key = format!("{CHUNK_KEY_HEADER}: {CHUNK_KEY}");
        let reply = sandbox.try_curl(&["-H", &key, &format!("https://{STORAGE_HOST}{target}")]);
        reply.is_ok_and(|reply| reply.status == 200)
    };
    // On a slow machine a URL may expire before its first request.
    let target = wait_for("an allowed URL", || {
        query_chunk_targets(&mut driver, [1, 1, 1])
            .pop()
            .filter(|target| fetch(target))
    });
    wait_until("the URL to expire", || !fetch(&target));
}

#[test]
fn gibibyte_result_streams_in_bounded_memory() {
    let env = TestEnv::new();
    let (_mock, mut engine, sandbox) = start_fixture(&env, "");
    let mut driver = RawDriver::logged_in(&sandbox);
    let mut read_result = |shape| {
        let targets = query_chunk_targets(&mut driver, shape);
        let mut storage = sandbox.http1(STORAGE_HOST);
        // Each chunk lacks its last row's comma.
        targets
            .iter()
            .map(|target| storage.call("GET", target, &KEY_HEADERS, "").body.len() + 1)
            .sum::<usize>()
    };
    let rows = |bytes| bytes / ROW_BYTES;

    assert_eq!(read_result([rows(MIB), 1, rows(MIB)]), MIB);
    engine.process().reset_peak_memory();
    let before = engine.process().read_memory_bytes("VmHWM");
    // The URLs follow the inline rows, so the engine must parse those first.
    assert_eq!(
        read_result([rows(64 * MIB), 16, rows(64 * MIB)]),
        1024 * MIB
    );
    let after = engine.process().read_memory_bytes("VmHWM");
    println!("the engine's peak memory went from {before} to {after} bytes");
    assert!(after < before + 40 * MIB as u64, "{before} to {after}");
}

#[test]
fn drivers_access_only_listed_stage() {
    let env = TestEnv::new();
    let (s3, mock, engine) = (S3::start(&env), Snowflake::start(&env), Engine::start(&env));
    let bucket = S3::ROUTE.0;
    let service = format_service_table(
        &env,
        ACCOUNT,
        &format!(r#"stages = ["https://{bucket}/ours/"]"#),
    );
    let policy =
        env.write_policy_with_routes(&service, &[(HOST, mock.server.address().port()), S3::ROUTE]);

    let all_steps = ["put-and-get", "large-binds", "data-frame"];
    for (driver, steps) in [
        (Driver::Python3, &all_steps[..2]),
        (Driver::Python4, &all_steps),
        (Driver::Python5, &all_steps),
        (Driver::Node, &all_steps[..2]),
        (Driver::Go, &all_steps[..1]),
    ] {
        let key_prefix = format!("ours/{driver:?}/");
        mock.set_stage(S3::stage_info(&key_prefix));
        let output = driver
            .command(&env, &engine.create_sandbox(&policy), steps)
            .assert_success()
            .json();
        let expected = [json!("a,b\n1,2\n"), json!(true), json!(true)];
        assert_eq!(output, json!(expected[..steps.len()]), "{driver:?}");
        assert_eq!(s3.count_objects(&key_prefix), steps.len(), "{driver:?}");

        mock.set_stage(S3::stage_info("ours-not/"));
        let output = driver
            .command(&env, &engine.create_sandbox(&policy), &all_steps[..1])
            .assert_success()
            .json();
        let driver_error = output[0]["error"].as_str().unwrap();
        assert!(
            driver_error.contains(&format!("https://{bucket}/ours-not/")),
            "{driver:?}: {driver_error}"
        );
    }

    mock.set_stage(S3::stage_info("ours/cli/"));
    let sandbox = engine.create_sandbox(&policy);
    let (file, home) = (env.write("report.csv", "a,b"), sandbox.home().display());
    let (put, get) = (
        format!("PUT 'file://{}' @~", file.display()),
        format!("GET @~/report.csv 'file://{home}'"),
    );
    snow_sql(&sandbox, &[&put, &get]).assert_success();
    assert_eq!(
        std::fs::read(sandbox.home().join("report.csv")).unwrap(),
        b"a,b"
    );

    for path in ["/ours-not/file", "/ours/../ours-not/file"] {
        let reply = sandbox.http1(bucket).call("PUT", path, &[], "data");
        reply.assert_refused("route_not_allowed");
    }
    assert_eq!(s3.count_objects("ours-not/"), 0);
}

#[test]
fn stage_list_applies_to_azure_and_google_cloud() {
    let env = TestEnv::new();
    let (mock, engine) = (Snowflake::start(&env), Engine::start(&env));
    let (azure, google) = ("acme.blob.core.windows.net", "storage.googleapis.com");
    let store = start_object_store(&env, &[azure, google]);
    let stages = format!(r#"stages = ["https://{azure}/ours/", "https://{google}/ours/"]"#);
    let policy = env.write_policy(
        &format_service_table(&env, ACCOUNT, &stages),
        &[&mock.server, &store],
    );

    for (host, cloud) in [(azure, "AZURE"), (google, "GCS")] {
        let stage = |bucket: &str| {
            json!({"locationType": cloud, "location": format!("{bucket}/{cloud}/"), "region": "west",
                   "storageAccount": "acme", "endPoint": (host == azure).then_some("blob.core.windows.net"),
                   "creds": {"AZURE_SAS_TOKEN": "?sig=signed", "GCS_ACCESS_TOKEN": "downscoped"}})
        };
        for driver in [Driver::Python4, Driver::Python5] {
            mock.set_stage(stage("ours"));
            let steps = ["put-and-get", "data-frame"];
            let output = driver
                .command(&env, &engine.create_sandbox(&policy), &steps)
                .assert_success();
            assert_eq!(
                output.json(),
                json!(["a,b\n1,2\n", true]),
                "{driver:?} on {cloud}"
            );
        }
        mock.set_stage(stage("theirs"));
        let sandbox = engine.create_sandbox(&policy);
        let reply = RawDriver::logged_in(&sandbox).query("PUT file:///report.csv @theirs");
        assert!(
            reply.text().contains(&format!("https://{host}/theirs/")),
            "{reply:?}"
        );
        let reply = sandbox.http1(host).call("PUT", "/theirs/file", &[], "data");
        reply.assert_refused("route_not_allowed");
    }
    assert!(
        store
            .requests()
            .iter()
            .all(|request| request.path().starts_with("/ours/"))
    );
}

#[test]
fn large_stage_reply_is_checked_before_its_credentials_are_sent() {
    let env = TestEnv::new();
    let (mock, _engine, sandbox) =
        start_fixture(&env, "stages = ['https://ours.s3.amazonaws.com/a/']");
    let query_stage = |location: &str| {
        mock.set_stage(
            json!({"creds": {"AWS_KEY_ID": "id", "AWS_SECRET_KEY": "stage-key"},
                   "path": "x".repeat(MIB), "locationType": "S3", "location": location}),
        );
        RawDriver::logged_in(&sandbox)
            .query("PUT file:///report.csv @stage")
            .text()
    };
    let reply = query_stage("ours/a/");
    assert!(reply.contains("handle_") && !reply.contains("stage-key"));
    let reply = query_stage("theirs/a/");
    assert!(!reply.contains("handle_") && !reply.contains("stage-key"));
    assert!(
        reply.contains("https://theirs.s3.amazonaws.com/a/"),
        "{reply}"
    );
}

#[test]
fn stage_after_streamed_rows_is_checked_before_its_credentials_are_sent() {
    let env = TestEnv::new();
    let account = MockServer::tls(&env, &[HOST]).respond_with(|request| {
        let stage = json!({"creds": {"AWS_KEY_ID": "id", "AWS_SECRET_KEY": "stage-key"},
                           "path": "x".repeat(MIB), "locationType": "S3", "location": request.query("bucket")});
        json(
            200,
            &json!({"data": {"rowset": [["x".repeat(MIB)]], "uploadInfo": stage}}),
        )
    });
    let service =
        format_service_table(&env, ACCOUNT, "stages = ['https://ours.s3.amazonaws.com/']");
    let engine = Engine::start(&env);
    let sandbox = engine.create_sandbox(&env.write_policy(&service, &[&account]));
    let query_stage = |bucket: &str| {
        let url = format!("https://{HOST}/queries/v1/query-request?bucket={bucket}");
        sandbox
            .shell(&format!(
                "curl -sS --cacert \"$SSL_CERT_FILE\" -d '{{}}' '{url}'"
            ))
            .run_to_exit()
    };
    let listed = query_stage("ours");
    assert!(listed.status.success() && listed.stdout.contains("handle_"));
    assert!(!listed.stdout.contains("stage-key"));
    let unlisted = query_stage("theirs");
    assert!(unlisted.stdout.contains("rowset"), "{}", unlisted.stderr);
    assert!(!unlisted.status.success() && !unlisted.stdout.contains("AWS_SECRET_KEY"));
}
