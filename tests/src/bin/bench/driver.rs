//! A real driver's first connect, login and query, with a high-latency upstream.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use interceptor_tests::snowflake::{ACCOUNT, HOST, Snowflake, TOKEN};
use interceptor_tests::{CommandExt, MockServer, Sandbox, TestEnv, programs};
use serde_json::json;
use tokio::io::{self, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until};

use crate::harness::BenchHarness;
use crate::report::Row;
use crate::samples::Samples;

const ROUND_TRIP: Duration = Duration::from_millis(40);

pub fn measure_first_query(harness: &BenchHarness) -> Vec<Row> {
    let env = harness.env;
    let snowflake = Snowflake::start(env);
    let relay = start_delayed_upstream(env, snowflake.server.address());
    env.write("alice.token", TOKEN);
    let service = format!("[service.snowflake]\naccount = {ACCOUNT:?}\ntoken.file = 'alice.token'");
    let policy = env.write_policy(&service, &[&relay]);
    let script = env.write(
        "first_query.py",
        include_str!("../../../drivers/first_query.py"),
    );

    let engines = Vec::from_iter([None].into_iter().chain(harness.engines().iter().map(Some)));
    let results = harness.interleave(&engines, |engine| {
        let sandbox = match engine {
            None => create_direct_sandbox(env),
            Some(metered) => metered.engine.create_sandbox(&policy),
        };
        let output = sandbox
            .command(programs::bin("python5", "python"))
            .arg(&script)
            .assert_success();
        env.replace_file("/etc/hosts", "127.0.0.1 localhost\n");
        output.json().as_f64().unwrap() * 1000.0
    });
    let mut samples = results.into_iter().map(Samples::from_iter);
    let direct = samples.next().unwrap();
    let kinds = harness.engines().iter().map(|engine| engine.kind);
    let title = "A driver's first login and query, 40 ms from the upstream (ms)";
    vec![Row::new(title, &kinds.zip(samples).collect()).with_baseline("no proxy", &direct, 0.75)]
}

/// Returns an unattached sandbox that has the real token and connects to the upstream directly.
fn create_direct_sandbox(env: &TestEnv) -> Sandbox {
    env.replace_file("/etc/hosts", &format!("127.0.0.1 localhost {HOST}\n"));
    let mut sandbox = Sandbox::on_host_network(env);
    sandbox.set_env(&json!({
        "SNOWFLAKE_ACCOUNT": ACCOUNT,
        "SNOWFLAKE_HOST": HOST,
        "SNOWFLAKE_TOKEN": TOKEN,
        "SSL_CERT_FILE": env.path("test-ca.pem"),
    }));
    sandbox
}

/// Relays port 443 to `server`, adding [`ROUND_TRIP`] of latency. Not every kernel has netem.
fn start_delayed_upstream(env: &TestEnv, server: SocketAddr) -> MockServer {
    let relay = MockServer::plain(env, &[HOST]).bind_to((Ipv4Addr::LOCALHOST, 443).into());
    relay.serve_raw(move |client| async move {
        // TCP's own handshake.
        sleep(ROUND_TRIP).await;
        let server = TcpStream::connect(server).await.unwrap();
        server.set_nodelay(true).unwrap();
        let ((from_client, to_client), (from_server, to_server)) =
            (io::split(client), io::split(server));
        tokio::join!(
            copy_with_delay(from_client, to_server),
            copy_with_delay(from_server, to_client)
        );
    })
}

async fn copy_with_delay(mut reader: impl AsyncRead + Unpin, mut writer: impl AsyncWrite + Unpin) {
    let (sender, mut in_flight) = mpsc::channel(1024);
    let receive = async move {
        let mut buffer = vec![0; 64 * 1024];
        while let Ok(length @ 1..) = reader.read(&mut buffer).await {
            let due = Instant::now() + ROUND_TRIP / 2;
            let _ = sender.send((due, buffer[..length].to_vec())).await;
        }
    };
    let deliver = async move {
        while let Some((due, bytes)) = in_flight.recv().await {
            sleep_until(due).await;
            writer.write_all(&bytes).await?;
        }
        writer.shutdown().await
    };
    let _ = tokio::join!(receive, deliver);
}
