//! The response guard withholds a credential that a service reflects, in each supported encoding.

use std::io::Write;
use std::sync::mpsc;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use flate2::Compression;
use flate2::write::{GzEncoder, ZlibEncoder};
use http::{HeaderMap, Request, Response};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use interceptor_tests::snowflake::gzip;
use interceptor_tests::*;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

const HOST: &str = "api.example.com";
const TOKEN: &str = "tok_Kq83hfZ0/w7mvb+2x9Lr5Tn1Ys6Dc4Ju==";
/// Another token of the same format, which the guard must forward.
const DECOY: &str = "tok_Kq83hfZ0/w7mvb+2x9Lr5Tn1Ys6Dc4Jx==";

fn attach_sandbox<'e>(env: &'e TestEnv, api: &MockServer) -> (Engine<'e>, Sandbox) {
    env.write("token", TOKEN);
    let service = format!(
        "[service.api]\nhosts = [{HOST:?}]\ninject = ['bearer', 'basic']\nenv = 'API_KEY'\ntoken.file = 'token'"
    );
    let engine = Engine::start(env);
    let sandbox = engine.create_sandbox(&env.write_policy(&service, &[api]));
    (engine, sandbox)
}

fn build_get(path: &str, credential: &str) -> Request<Body> {
    let request = Request::get(path).header("authorization", format!("Bearer {credential}"));
    request.header("te", "trailers").body(full("")).unwrap()
}

fn build_response(body: Body, headers: &[(&str, &str)]) -> Response<Body> {
    let response = headers
        .iter()
        .fold(Response::builder(), |builder, &(name, value)| {
            builder.header(name, value)
        });
    response.body(body).unwrap()
}

/// Waits for `count` `secret_reflected` events, and asserts that the log doesn't contain the token.
fn assert_reflection_count(engine: &Engine, count: usize) {
    let audit = engine.audit();
    let events = audit.wait_for_count(count, |event| event["reason"] == "secret_reflected");
    assert_eq!(events.len(), count);
    assert!(!audit.text().contains(TOKEN));
}

/// The parts of a response that the client received before any error.
#[derive(Debug, Default, PartialEq)]
struct Received {
    link: Option<String>,
    body: Vec<u8>,
    trailers: HeaderMap,
    is_success: bool,
}

fn receive_response(env: &TestEnv, mut client: Client, request: Request<Body>) -> Received {
    let mut received = Received::default();
    env.block_on(async {
        let mut response = client.send_streaming(request).await.ok()?;
        received.link = response
            .headers()
            .get("link")
            .map(|link| link.to_str().unwrap().into());
        while let Some(frame) = response.frame().await {
            match frame.ok()?.into_data() {
                Ok(data) if response.status() == 200 => received.body.extend(data),
                Ok(refusal) => assert!(!String::from_utf8_lossy(&refusal).contains(&TOKEN[..8])),
                Err(frame) => received.trailers = frame.into_trailers().unwrap(),
            }
        }
        received.is_success = response.status() == 200;
        Some(())
    });
    received
}

const FORMS: [&str; 16] = [
    "plain",
    "gzip",
    "deflate",
    "json",
    "json-in-json",
    "link-in-body",
    "link",
    "base64",
    "base64-mime",
    "base64-github",
    "hex",
    "hex-s3",
    "trailer",
    "byte-by-byte",
    "grpc",
    "grpc-gzip",
];

fn encode_token(form: &str, token: &str) -> Response<Body> {
    let encoded: String = form_urlencoded::byte_serialize(token.as_bytes()).collect();
    let link = format!("<https://{HOST}/next?access_token={encoded}>");
    let json = format!(r#""{}""#, token.replace('/', r"\/").replace('+', r"\u002B"));
    let grpc = |flag: u8, message: &[u8]| {
        let body = [&[flag][..], &(message.len() as u32).to_be_bytes(), message].concat();
        build_response(
            full(body),
            &[
                ("content-type", "application/grpc"),
                ("grpc-encoding", "gzip"),
            ],
        )
    };
    // The prefix puts a line break inside the token at both widths.
    let file = format!("# The credentials of this deployment\ntoken={token}\n");
    let wrap_base64 = |width: usize, separator: &str| {
        let encoded = STANDARD.encode(&file);
        let lines: Vec<_> = encoded.as_bytes().chunks(width).collect();
        String::from_utf8(lines.join(separator.as_bytes())).unwrap()
    };
    let hex: Vec<_> = file.bytes().map(|byte| format!("{byte:02x}")).collect();
    match form {
        "base64-mime" => text(200, wrap_base64(76, "\r\n")),
        "base64-github" => text(
            200,
            serde_json::json!({ "content": wrap_base64(60, "\n") }).to_string(),
        ),
        "hex" => text(200, hex.concat()),
        "hex-s3" => text(
            200,
            format!("<StringToSignBytes>{}</StringToSignBytes>", hex.join(" ")),
        ),
        "plain" => text(200, token.to_owned()),
        "gzip" => build_response(
            full(gzip(token.as_bytes())),
            &[("content-encoding", "gzip")],
        ),
        "deflate" => {
            let mut encoder = ZlibEncoder::new(Vec::new(), Compression::default());
            encoder.write_all(token.as_bytes()).unwrap();
            build_response(
                full(encoder.finish().unwrap()),
                &[("content-encoding", "deflate")],
            )
        }
        "json" => text(200, json),
        "json-in-json" => text(200, serde_json::to_string(&json).unwrap()),
        "link-in-body" => text(200, link),
        "link" => build_response(full(""), &[("link", &link)]),
        "base64" => text(200, STANDARD.encode(format!("someone:{token}"))),
        "grpc" => grpc(0, token.as_bytes()),
        "grpc-gzip" => grpc(1, &gzip(token.as_bytes())),
        _ => {
            let ((mut sender, body), token) = (channel(), token.to_owned());
            let in_trailer = form == "trailer";
            tokio::spawn(async move {
                if in_trailer {
                    let field = ("x-token".parse().unwrap(), token.parse().unwrap());
                    return sender.send_trailers(HeaderMap::from_iter([field])).await;
                }
                for byte in token.bytes() {
                    sender.send_data(vec![byte].into()).await?;
                }
                Ok(())
            });
            build_response(body, &[("trailer", "x-token")])
        }
    }
}

/// Returns the bearer token in the form that the path names, or [`DECOY`] if there is a query.
fn echo_token(request: RecordedRequest) -> Response<Body> {
    let bearer = request
        .header("authorization")
        .unwrap()
        .trim_start_matches("Bearer ");
    encode_token(
        &request.path()[1..],
        request.uri.query().map_or(bearer, |_| DECOY),
    )
}

fn assert_reflections_withheld(protocol: &str) {
    let env = TestEnv::new();
    let api = MockServer::tls(&env, &[HOST])
        .alpn(&[protocol])
        .respond_with(echo_token);
    let (engine, sandbox) = attach_sandbox(&env, &api);
    let is_http2 = protocol == "h2";
    let get_through_engine = |path: &str| {
        let client = if is_http2 {
            sandbox.http2(HOST)
        } else {
            sandbox.http1(HOST)
        };
        receive_response(&env, client, build_get(path, sandbox.env("API_KEY")))
    };
    let get_directly = |path: &str| {
        let tls = env.block_on(async {
            let tcp = tokio::net::TcpStream::connect(api.address()).await.unwrap();
            let connector =
                tokio_rustls::TlsConnector::from(tls_client(&env.ca().pem(), &[protocol]));
            connector
                .connect(HOST.try_into().unwrap(), tcp)
                .await
                .unwrap()
        });
        let client = Client::handshake(env.runtime(), tls, &format!("https://{HOST}"), is_http2);
        receive_response(&env, client, build_get(path, TOKEN))
    };

    for (index, form) in FORMS.into_iter().enumerate() {
        let (echo, decoy) = (format!("/{form}"), format!("/{form}?decoy"));
        assert!(
            get_directly(&echo).is_success && get_directly(&echo) != get_directly(&decoy),
            "{form}"
        );
        assert_eq!(get_through_engine(&decoy), get_directly(&decoy), "{form}");

        let mut received = get_through_engine(&echo);
        // A refusal to a gRPC client has trailers of its own.
        assert!(!received.trailers.contains_key("x-token"), "{form}");
        received.trailers.clear();
        assert_eq!(received, Received::default(), "{form}");
        assert_reflection_count(&engine, index + 1);
    }
}

#[test]
fn guard_withholds_reflected_token_over_http1() {
    assert_reflections_withheld("http/1.1");
}

#[test]
fn guard_withholds_reflected_token_over_http2() {
    assert_reflections_withheld("h2");
}

#[test]
fn guard_withholds_reflected_basic_credential() {
    let env = TestEnv::new();
    let api = MockServer::tls(&env, &[HOST]).respond_with(|request| {
        text(
            200,
            request.header("authorization").unwrap_or("none").to_owned(),
        )
    });
    let (engine, sandbox) = attach_sandbox(&env, &api);
    assert_eq!(sandbox.http1(HOST).get("/").text(), "none");

    let pair = STANDARD.encode(format!("git:{}", sandbox.env("API_KEY")));
    let request = Request::get("/").header("authorization", format!("Basic {pair}"));
    let received = receive_response(&env, sandbox.http1(HOST), request.body(full("")).unwrap());
    assert_eq!(received, Received::default());
    let sent = format!("Basic {}", STANDARD.encode(format!("git:{TOKEN}")));
    assert_eq!(api.requests()[1].header("authorization"), Some(&*sent));
    assert_reflection_count(&engine, 1);
}

#[test]
fn guard_withholds_token_from_unauthenticated_request() {
    let env = TestEnv::new();
    let api = MockServer::tls(&env, &[HOST]).respond_with(|_| text(200, TOKEN));
    let (engine, sandbox) = attach_sandbox(&env, &api);
    let request = Request::get("/").body(full("")).unwrap();
    assert_eq!(
        receive_response(&env, sandbox.http1(HOST), request),
        Received::default()
    );
    assert_reflection_count(&engine, 1);
}

async fn read_next_chunk(response: &mut Response<Incoming>) -> Option<Bytes> {
    response.frame().await?.ok()?.into_data().ok()
}

#[test]
fn guard_forwards_stream_until_reflected_token() {
    let env = TestEnv::new();
    let (sender_queue, senders) = mpsc::channel();
    let api = MockServer::tls(&env, &[HOST]).respond_with(move |request| {
        let (sender, body) = channel();
        sender_queue.send(sender).unwrap();
        build_response(body, &[("content-encoding", &request.path()[1..])])
    });
    let (engine, sandbox) = attach_sandbox(&env, &api);

    for (index, coding) in ["identity", "gzip"].into_iter().enumerate() {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::none());
        let mut encode_chunk = |chunk: &str| -> Bytes {
            if coding == "identity" {
                return chunk.to_owned().into();
            }
            encoder.write_all(chunk.as_bytes()).unwrap();
            encoder.flush().unwrap();
            std::mem::take(encoder.get_mut()).into()
        };
        let mut client = sandbox.http1(HOST);
        env.block_on(async {
            let request = build_get(&format!("/{coding}"), sandbox.env("API_KEY"));
            let mut response = client.send_streaming(request).await.unwrap();
            let mut sender = senders.recv().unwrap();

            // The server sends no more until the client has received every byte before the token.
            let first = encode_chunk(&format!("data: one\n\ndata: {}", &TOKEN[..20]));
            sender.send_data(first).await.unwrap();
            let mut received = Vec::new();
            while !received.ends_with(b"data: one\n\ndata: ") {
                received.extend(read_next_chunk(&mut response).await.unwrap());
            }
            sender
                .send_data(encode_chunk(&format!("{}\n\n", &TOKEN[20..])))
                .await
                .unwrap();
            assert!(matches!(response.frame().await, Some(Err(_))), "{coding}");
        });
        assert_reflection_count(&engine, index + 1);
    }
}

#[test]
fn guard_offers_and_accepts_only_supported_encodings() {
    let env = TestEnv::new();
    let api = MockServer::tls(&env, &[HOST])
        .respond_with(|_| build_response(full("can't be read"), &[("content-encoding", "snappy")]));
    let (_engine, sandbox) = attach_sandbox(&env, &api);
    let accept_encoding = [("accept-encoding", "br, snappy, gzip")];

    let reply = sandbox.http1(HOST).call("GET", "/", &accept_encoding, "");
    reply.assert_refused("upstream_unreachable");
    assert_eq!(api.requests()[0].header("accept-encoding"), Some("gzip"));
    assert_eq!(
        sandbox
            .http1(HOST)
            .call("HEAD", "/", &accept_encoding, "")
            .status,
        200
    );
}

#[test]
fn guard_forwards_websocket_until_reflected_token() {
    let build_fragments = |token: &str| {
        let (first, second) = token.as_bytes().split_at(20);
        [&[0x01, 20], first, &[0x80, second.len() as u8], second].concat()
    };
    let env = TestEnv::new();
    let api = MockServer::tls(&env, &[HOST]).serve_streaming(move |request| async move {
        tokio::spawn(async move {
            let mut socket = TokioIo::new(hyper::upgrade::on(request).await.unwrap());
            for token in [DECOY, TOKEN] {
                socket.read_exact(&mut [0; 6]).await?;
                socket.write_all(&build_fragments(token)).await?;
                socket.flush().await?;
            }
            socket.read_to_end(&mut Vec::new()).await
        });
        let mut response = build_response(
            full(""),
            &[("connection", "upgrade"), ("upgrade", "websocket")],
        );
        *response.status_mut() = http::StatusCode::SWITCHING_PROTOCOLS;
        response
    });
    let (engine, sandbox) = attach_sandbox(&env, &api);
    let mut request = build_get("/socket", sandbox.env("API_KEY"));
    for (name, value) in [("connection", "upgrade"), ("upgrade", "websocket")] {
        request.headers_mut().insert(name, value.parse().unwrap());
    }

    let mut client = sandbox.http1(HOST);
    env.block_on(async {
        let response = client.send_streaming(request).await.unwrap();
        let mut socket = TokioIo::new(hyper::upgrade::on(response).await.unwrap());
        let empty_message = b"\x81\x80mask";

        socket.write_all(empty_message).await.unwrap();
        socket.flush().await.unwrap();
        let mut decoy = vec![0; build_fragments(DECOY).len()];
        socket.read_exact(&mut decoy).await.unwrap();
        assert_eq!(decoy, build_fragments(DECOY));

        socket.write_all(empty_message).await.unwrap();
        socket.flush().await.unwrap();
        let mut rest = Vec::new();
        let _ = socket.read_to_end(&mut rest).await;
        let is_one_close_frame = rest[0] == 0x88 && usize::from(rest[1]) == rest.len() - 2;
        assert!(is_one_close_frame && rest[4..].starts_with(b"secret_reflected"));
    });
    assert_reflection_count(&engine, 1);
}
