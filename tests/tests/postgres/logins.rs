//! The client's login to the engine.

use std::io::{Read, Write};

use super::*;

#[test]
fn psql_logs_in_with_every_tls_setting() {
    let env = TestEnv::new();
    let (_server, engine) = (Postgres::start(&env), Engine::start(&env));
    let sandbox = create_sandbox(&env, &engine);
    let sql = "SELECT current_user, current_database(), ssl FROM pg_stat_ssl \
               WHERE pid = pg_backend_pid()";
    let all_settings = [
        "",
        sandbox.env("DATABASE_URL"),
        "sslmode=disable",
        "sslmode=allow",
        "sslmode=require channel_binding=disable",
        "sslmode=require channel_binding=require",
        "sslmode=verify-ca sslsni=0",
        "sslmode=verify-full ssl_max_protocol_version=TLSv1.2 channel_binding=require",
        "sslmode=verify-full sslnegotiation=direct channel_binding=require",
        "sslrootcert=system require_auth=scram-sha-256",
        "max_protocol_version=3.2",
    ];
    for settings in all_settings {
        assert_eq!(query(&sandbox, settings, sql), "app|shop|t", "{settings}");
    }

    let audit = engine.audit();
    let events = audit.wait_for_count(all_settings.len(), |it| it["method"] == "SESSION");
    assert_eq!(events.len(), all_settings.len());
    for event in events {
        for (field, expected) in [
            ("kind", "connection"),
            ("service", "postgres"),
            ("host", "db.example.com:5432"),
            ("path", "/shop"),
            ("decision", "injected"),
            ("injected_at", "password"),
        ] {
            assert_eq!(event[field], expected, "{event}");
        }
        assert!(event["request_bytes"].as_u64() > Some(sql.len() as u64));
    }
    assert!(!audit.text().contains("pg_stat_ssl") && !audit.text().contains(PASSWORD));
}

#[test]
fn client_cannot_change_login() {
    let env = TestEnv::new();
    let (server, engine) = (Postgres::start(&env), Engine::start(&env));
    server.query("GRANT reader TO app");
    let sandbox = create_sandbox(&env, &engine);
    let only_app = r#"allows only user "app" with database "shop""#;
    let placeholder_name = format!("application_name={}", sandbox.env("PGPASSWORD"));
    for (settings, expected) in [
        ("user=reader", only_app),
        ("dbname=postgres", only_app),
        ("options='-c role=reader'", r#""role" is not allowed"#),
        ("options=endpoint=other", "`options` may hold only"),
        ("replication=database", "replication connections"),
        ("password=guess", "(foreign_credential)"),
        (&format!("password='{PASSWORD}'"), "(foreign_credential)"),
        (&placeholder_name, "(placeholder_misuse)"),
    ] {
        assert_refused(&mut psql(&sandbox, settings, "SELECT 1"), expected);
    }
    let settings = "options='-c search_path=a,b --statement-timeout=9min -capp.tenant=7'";
    let sql = "SELECT current_setting('search_path'), current_setting('statement_timeout'), \
               current_setting('app.tenant')";
    assert_eq!(query(&sandbox, settings, sql), "a,b|9min|7");

    let audit = engine.audit();
    let event = audit.wait_for(|event| event["reason"] == "placeholder_misuse");
    assert_eq!(event["service"], "postgres");
    audit.wait_for(|event| event["decision"] == "injected");
    assert!(!audit.text().contains(sandbox.env("PGPASSWORD")));

    // The server itself accepts what the engine has refused.
    let control = format!(
        "{}?hostaddr=127.0.0.1&port={PORT}",
        postgres::format_url("app")
    );
    let unattached = Sandbox::on_host_network(&env);
    let mut control = psql(&unattached, &control, "SELECT user");
    let output = control.env("PGOPTIONS", "-c role=reader").assert_success();
    assert_eq!(output.stdout, "reader\n");
}

#[test]
fn malformed_startup_gets_error_response() {
    let env = TestEnv::new();
    let engine = Engine::start(&env);
    let sandbox = create_sandbox(&env, &engine);
    let gss_request = b"\0\0\0\x08\x04\xd2\x16\x30";
    for (packet, expected) in [
        (&b"GET "[..], "from 4 to 10000 bytes"),
        (b"\0\0\0\x08\0\x02\0\0", "protocol version 2.0"),
        (b"\0\0\0\x17\0\x03\0\0user\0a\0user\0b\0\0", "`user` once"),
        (&gss_request.repeat(2), "asked for encryption again"),
    ] {
        let mut socket = sandbox.tcp(HOST, 5432).unwrap();
        socket.write_all(packet).unwrap();
        let mut reply = Vec::new();
        socket.read_to_end(&mut reply).unwrap();
        let reply = String::from_utf8_lossy(&reply);
        assert!(
            reply.contains("C08P01") && reply.contains(expected),
            "{reply}"
        );
    }

    // Plain text that follows a request for TLS is no part of the session.
    let mut socket = sandbox.tcp(HOST, 5432).unwrap();
    let packets = b"\0\0\0\x08\x04\xd2\x16\x2f\0\0\0\x20\0\x03\0\0user\0app\0database\0shop\0\0";
    socket.write_all(packets).unwrap();
    let mut reply = Vec::new();
    socket.read_to_end(&mut reply).ok();
    assert!(!String::from_utf8_lossy(&reply).contains("SCRAM"));
    (engine.audit()).wait_for(|event| event["reason"] == "malformed_request");
}

#[test]
fn services_share_server_and_are_selected_by_user() {
    let env = TestEnv::new();
    let (_server, engine) = (Postgres::start(&env), Engine::start(&env));
    env.write("database.url", postgres::format_url("app"));
    env.write("password", PASSWORD);
    let policy = format!(
        "{URL_SERVICE}
         [service.reports]
         preset = 'postgres'
         host = '{HOST}'
         user = 'reader'
         database = 'shop'
         requests_per_minute = 1
         token.file = 'password'"
    );
    let sandbox = engine.create_sandbox(&env.write_policy_with_routes(&policy, &[(HOST, PORT)]));
    let reports_url = sandbox.env("REPORTS_URL");
    assert_eq!(query(&sandbox, "", "SELECT user"), "app");
    assert_refused(
        &mut psql(&sandbox, "user=reader", "SELECT 1"),
        "Send its reports placeholder",
    );
    assert_eq!(query(&sandbox, reports_url, "SELECT user"), "reader");
    wait_until("the rate limit", || {
        let output = psql(&sandbox, reports_url, "SELECT 1").run_to_exit();
        output.stderr.contains("requests_per_minute = 1")
    });
}
