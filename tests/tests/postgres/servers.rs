//! The engine's login to the server.

use std::sync::{Arc, Mutex};

use nix::sys::signal::Signal;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

use super::*;

/// Starts a server that accepts a request for TLS, and passes each TLS stream to `serve`.
fn start_tls_server<F: Future<Output = ()> + Send + 'static>(
    env: &TestEnv,
    serve: impl Fn(TlsStream<Box<dyn Stream>>) -> F + Clone + Send + Sync + 'static,
) -> MockServer {
    let acceptor = TlsAcceptor::from(Arc::new(env.ca().tls_server(&[HOST])));
    MockServer::plain(env, &[HOST]).serve_raw(move |mut stream| {
        let (acceptor, serve) = (acceptor.clone(), serve.clone());
        async move {
            stream.read_u64().await.unwrap();
            stream.write_all(b"S").await.unwrap();
            serve(acceptor.accept(stream).await.unwrap()).await;
        }
    })
}

#[test]
fn engine_uses_each_authentication_method() {
    let env = TestEnv::new();
    let (server, engine) = (Postgres::start(&env), Engine::start(&env));
    let attach = |user, parameters| {
        let url = postgres::format_url(user) + parameters;
        engine.create_sandbox(&write_policy(&env, &url, PORT))
    };
    for (user, parameters) in [
        ("md5_user", ""),
        ("clear_user", "?sslmode=disable"),
        ("app", "?sslnegotiation=direct&channel_binding=require"),
    ] {
        assert_eq!(query(&attach(user, parameters), "", "SELECT user"), user);
    }
    let sandbox = attach("clear_user", "?channel_binding=require");
    assert_refused(&mut psql(&sandbox, "", "SELECT 1"), "no channel binding");

    server.query("ALTER ROLE reader PASSWORD 'another'");
    assert_refused(
        &mut psql(&attach("reader", ""), "", "SELECT 1"),
        r#"password authentication failed for user "reader""#,
    );
    let expected = "the server rejected the login with SQLSTATE 28P01";
    (engine.audit()).wait_for(|event| event["message"] == expected);
}

#[test]
fn unverified_server_gets_no_password() {
    let env = TestEnv::new();
    let (server, engine) = (Postgres::start(&env), Engine::start(&env));
    let url = postgres::format_url("routed") + "?sslmode=disable";
    env.write("database.url", url.replace(HOST, "other.example.com"));
    let policy = env.write_policy_with_routes(URL_SERVICE, &[("other.example.com", PORT)]);
    assert_refused(
        &mut psql(&engine.create_sandbox(&policy), "", "SELECT 1"),
        "certificate verification failed",
    );

    let control = format!("{url}&hostaddr=127.0.0.1&port={PORT}");
    assert_eq!(
        query(&Sandbox::on_host_network(&env), &control, "SELECT 1"),
        "1"
    );
    drop(server);
    let plain_server = MockServer::plain(&env, &[HOST]).serve_raw(|mut stream| async move {
        stream.read_u64().await.unwrap();
        stream.write_all(b"N").await.unwrap();
    });
    let sandbox = engine.create_sandbox(&write_policy(&env, &url, plain_server.address().port()));
    assert_refused(&mut psql(&sandbox, "", "SELECT 1"), "has no TLS");
}

#[test]
fn server_that_skips_scram_proof_is_refused() {
    let env = TestEnv::new();
    let engine = Engine::start(&env);
    let server = start_tls_server(&env, |mut stream| async move {
        let messages = b"R\0\0\0\x17\0\0\0\x0aSCRAM-SHA-256\0\0R\0\0\0\x08\0\0\0\0Z\0\0\0\x05I";
        stream.write_all(messages).await.unwrap();
        stream.read_to_end(&mut Vec::new()).await.ok();
    });
    let policy = write_policy(&env, &postgres::format_url("app"), server.address().port());
    assert_refused(
        &mut psql(&engine.create_sandbox(&policy), "", "SELECT 1"),
        "sent an unexpected message",
    );
}

#[test]
fn hosted_url_is_routed_by_sni_and_keeps_its_options() {
    let env = TestEnv::new();
    let (_server, engine) = (Postgres::start(&env), Engine::start(&env));
    let server_names = Arc::new(Mutex::new(Vec::new()));
    let recorded_names = server_names.clone();
    let router = start_tls_server(&env, move |mut client| {
        let name = client.get_ref().1.server_name().map(str::to_owned);
        recorded_names.lock().unwrap().push(name);
        async move {
            let server = tokio::net::TcpStream::connect(("127.0.0.1", PORT)).await;
            _ = tokio::io::copy_bidirectional(&mut client, &mut server.unwrap()).await;
        }
    });
    let url = postgres::format_url("routed") + "?sslmode=require&options=-c%20app.tenant%3Dours";
    let sandbox = engine.create_sandbox(&write_policy(&env, &url, router.address().port()));
    let settings = "sslmode=disable options='-c app.tenant=theirs'";
    assert_eq!(query(&sandbox, settings, "SHOW app.tenant"), "ours");
    assert_eq!(*server_names.lock().unwrap(), [Some(HOST.to_owned())]);
}

#[test]
fn queries_and_cancel_work_behind_pgbouncer() {
    let env = TestEnv::new();
    let (server, engine) = (Postgres::start(&env), Engine::start(&env));
    let _pgbouncer = postgres::start_pgbouncer(&env, env.command("unshare"), "transaction");
    let url = postgres::format_url("app");
    let sandbox = engine.create_sandbox(&write_policy(&env, &url, postgres::PGBOUNCER_PORT));
    let settings = "channel_binding=require";
    assert_eq!(query(&sandbox, settings, "SELECT user"), "app");

    let mut sleep = start_sleep(&sandbox, &server);
    sleep.signal(Signal::SIGINT);
    assert!(sleep.wait().stderr.contains("canceling statement"));

    let _sleep = start_sleep(&sandbox, &server);
    engine.detach(&sandbox, &[]);
    wait_for_cancellation(&sandbox, &server);
}
