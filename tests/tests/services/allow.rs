//! The hosts and TCP destinations in `[allow]`.

use std::io::{Read, Write};

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::*;

#[test]
fn allowed_hosts_are_scanned_and_audited_without_injection() {
    let env = TestEnv::new();
    let engine = Engine::start(&env);
    let tls_server = start_server(&env, &["a.b.cdn.test", "index.test"]);
    let plain = MockServer::plain(&env, &["mirror.test"]).respond_with(|_| text(200, "plain"));
    let extra_toml = "inject = 'bearer'
        [allow]
        hosts = ['*.cdn.test', 'mirror.test', { host = 'index.test', routes.allow = 'GET /**' }]";
    let sandbox = attach_sandbox(&env, &engine, extra_toml, &[&tls_server, &plain]);
    let placeholder = sandbox.env("API_TOKEN");

    for url in ["https://a.b.cdn.test/", "http://mirror.test/"] {
        for option in ["--oauth2-bearer", "--data"] {
            sandbox
                .curl(&[option, placeholder, url])
                .assert_refused("placeholder_misuse");
        }
    }
    let upload = sandbox.curl(&["--data", "x", "https://index.test/upload"]);
    upload.assert_refused("route_not_allowed");
    assert_eq!(sandbox.resolve("cdn.test"), Some(REFUSED_ADDRESS));
    assert!(tls_server.requests().is_empty() && plain.requests().is_empty());

    assert_eq!(sandbox.curl(&["http://mirror.test/"]).text(), "plain");
    assert_eq!(
        sandbox.curl(&["https://index.test/@scope%2fname"]).text(),
        "hello"
    );
    assert_eq!(get_last_request(&tls_server).path(), "/@scope%2fname");
    assert_eq!(sandbox.curl(&["https://a.b.cdn.test/x"]).text(), "hello");
    assert_eq!(get_last_request(&tls_server).header("authorization"), None);
    let event = engine.audit().wait_for(|event| event["path"] == "/x");
    assert_eq!(
        (&event["decision"], &event["status"]),
        (&json!("forwarded"), &json!(200))
    );
}

#[test]
fn tcp_destinations_are_relayed_without_inspection() {
    let env = TestEnv::new();
    let engine = Engine::start(&env);
    // Like SSH, the server sends first. It echoes its input after the client's half-close.
    let database = MockServer::plain(&env, &["db.test"]).serve_raw(|mut stream| async move {
        stream.write_all(b"ready\n").await.unwrap();
        let mut received = Vec::new();
        stream.read_to_end(&mut received).await.unwrap();
        stream.write_all(&received).await.unwrap();
    });
    let pinned = start_server(&env, &["pinned.test"]);
    let extra_toml = "inject = 'bearer'\n[allow]\ntcp = ['db.test:5432', 'pinned.test:443']";
    let sandbox = attach_sandbox(&env, &engine, extra_toml, &[&database, &pinned]);
    let placeholder = sandbox.env("API_TOKEN");

    let mut stream = sandbox.tcp("db.test", 5432).unwrap();
    let mut greeting = [0; 6];
    stream.read_exact(&mut greeting).unwrap();
    assert_eq!(&greeting, b"ready\n");
    stream.write_all(placeholder.as_bytes()).unwrap();
    stream.shutdown(std::net::Shutdown::Write).unwrap();
    assert_eq!(std::io::read_to_string(stream).unwrap(), placeholder);
    engine.audit().wait_for(|event| {
        event["host"]
            .as_str()
            .is_some_and(|host| host.starts_with("db.test"))
    });

    assert!(sandbox.try_curl(&["http://db.test:5433/"]).is_err());
    let audit = engine.audit();
    audit.wait_for(|event| event["reason"] == "host_not_allowed");
    assert_eq!(database.connection_count(), 1);

    // The client sees the server's own certificate.
    let server_ca = env.path("test-ca.pem");
    let reply = sandbox.curl(&[
        "--cacert",
        server_ca.to_str().unwrap(),
        "https://pinned.test/",
    ]);
    assert_eq!(reply.text(), "hello");
}
