//! PostgreSQL sessions. Both peers are scripted, so that packaging needs no database server.

use std::io;
use std::sync::Arc;

use futures_util::future::join_all;
use interceptor_tests::{MockServer, Sandbox, Stream, tls_client};
use postgres_protocol::authentication::sasl::{ChannelBinding, SCRAM_SHA_256, ScramSha256};
use tokio::io::AsyncReadExt;
use tokio_rustls::TlsConnector;

use crate::Training;
use crate::content::{Generator, SQL};
use crate::round_trip::{RoundTrip, send_requests, serve_requests, write_message};

const HOST: &str = "fleet-db.example.net";
const ALPN: &[&str] = &["postgresql"];
const SESSION_COUNT: usize = 4;
const READY_FOR_QUERY: u8 = b'Z';

pub fn run_queries(training: &mut Training) {
    let (env, mut generator) = (training.env, Generator::default());
    let queries: Arc<[_]> = (0..30).map(|it| create_query(&mut generator, it)).collect();
    let served = queries.clone();
    let server = MockServer::tls(env, &[HOST])
        .alpn(ALPN)
        .serve_raw(move |stream| {
            let served = served.clone();
            async move { drop(serve_session(stream, &served).await) }
        });
    let url = format!("postgresql://depot:Vt4nR8wLq2Zp6Hx0@{HOST}/fleet?sslnegotiation=direct");
    env.write("fleet.url", url);
    let policy = env.write_policy("service.postgres.token.file = 'fleet.url'", &[&server]);
    let sandbox = training.engine.create_sandbox(&policy);
    let count = training.scale_count(12_000 / SESSION_COUNT);
    let run_session = |_| async { send_requests(log_in(&sandbox).await, &queries, count).await };
    env.block_on(join_all((0..SESSION_COUNT).map(run_session)));
}

/// Returns a query and its rows. An odd `index` selects the extended query protocol.
fn create_query(generator: &mut Generator, index: usize) -> RoundTrip {
    let sql = generator.generate_text(SQL, 20..400);
    let (request, mut response) = match index % 2 {
        0 => (encode_message(b'Q', format!("{sql}\0")), Vec::new()),
        _ => {
            let request = [
                encode_message(b'P', format!("\0{sql}\0\0\0")),
                encode_message(b'B', [0; 8]),
                encode_message(b'E', [0; 5]),
                encode_message(b'S', ""),
            ];
            let response = [encode_message(b'1', ""), encode_message(b'2', "")];
            (request.concat(), response.concat())
        }
    };
    let row_count = if index == 0 { 300 } else { index % 4 };
    for _ in 0..row_count {
        let value = generator.generate_json(1..150);
        let length = (value.len() as u32).to_be_bytes();
        let row = [&1_u16.to_be_bytes(), &length[..], value.as_bytes()].concat();
        response.extend(encode_message(b'D', row));
    }
    response.extend(encode_message(b'C', format!("SELECT {row_count}\0")));
    response.extend(encode_message(READY_FOR_QUERY, "I"));
    RoundTrip { request, response }
}

/// Accepts any login, and responds to `queries`.
async fn serve_session(mut stream: impl Stream, queries: &[RoundTrip]) -> io::Result<()> {
    read_body(&mut stream).await?;
    let greeting = [
        encode_message(b'R', [0; 4]),
        encode_message(b'S', "server_version\x0018.1\0"),
        encode_message(READY_FOR_QUERY, "I"),
    ];
    write_message(&mut stream, &greeting.concat()).await?;
    serve_requests(stream, queries).await
}

/// Logs in from `sandbox` with its placeholder, and returns a connection that is ready for a query.
async fn log_in(sandbox: &Sandbox) -> impl Stream {
    let tcp = sandbox.tcp(HOST, 5432).unwrap();
    tcp.set_nonblocking(true).unwrap();
    let tcp = tokio::net::TcpStream::from_std(tcp).unwrap();
    let connector = TlsConnector::from(tls_client(&sandbox.ca_pem(), ALPN));
    let mut stream = (connector.connect(HOST.try_into().unwrap(), tcp).await).unwrap();

    let password = sandbox.env("PGPASSWORD").as_bytes();
    let mut scram = ScramSha256::new(password, ChannelBinding::unsupported());
    let startup = encode_body("\0\x03\0\0user\0depot\0database\0fleet\0\0".as_bytes());
    write_message(&mut stream, &startup).await.unwrap();
    read_until_message(&mut stream, b'R').await;
    let length = (scram.message().len() as u32).to_be_bytes();
    let initial = [SCRAM_SHA_256.as_bytes(), b"\0", &length, scram.message()].concat();
    write_message(&mut stream, &encode_message(b'p', initial))
        .await
        .unwrap();
    let challenge = read_until_message(&mut stream, b'R').await;
    scram.update(&challenge[4..]).unwrap();
    write_message(&mut stream, &encode_message(b'p', scram.message()))
        .await
        .unwrap();
    read_until_message(&mut stream, READY_FOR_QUERY).await;
    stream
}

fn encode_message(tag: u8, body: impl AsRef<[u8]>) -> Vec<u8> {
    [vec![tag], encode_body(body.as_ref())].concat()
}

/// Prefixes `body` with a length that counts itself.
fn encode_body(body: &[u8]) -> Vec<u8> {
    [&(body.len() as u32 + 4).to_be_bytes(), body].concat()
}

async fn read_body(stream: &mut impl Stream) -> io::Result<Vec<u8>> {
    let mut body = vec![0; stream.read_u32().await? as usize - 4];
    stream.read_exact(&mut body).await?;
    Ok(body)
}

/// Returns the body of the next message that has `expected_tag`. Panics at an `ErrorResponse`.
async fn read_until_message(stream: &mut impl Stream, expected_tag: u8) -> Vec<u8> {
    loop {
        let tag = stream.read_u8().await.unwrap();
        let body = read_body(stream).await.unwrap();
        assert_ne!(tag, b'E', "{}", String::from_utf8_lossy(&body));
        if tag == expected_tag {
            return body;
        }
    }
}
