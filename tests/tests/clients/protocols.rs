//! gRPC and WebSocket, with a real library at both ends.

use super::*;

const PORT: u16 = 8443;

/// Runs `server` with a certificate, a key, the port and the token as its arguments, and then
/// `client` in a sandbox. Returns what the client printed.
fn run_server_and_client(server: &str, client: &str) -> String {
    let env = TestEnv::new();
    let engine = Engine::start(&env);
    let (certificate, key) = env.ca().issue(&["echo.test"]);
    let mut server = env
        .command(programs::bin("service-sdks", "python"))
        .args(["-u", "-c", server])
        .args([
            env.write("server.pem", certificate),
            env.write("server.key", key),
        ])
        .args([&PORT.to_string(), TOKEN])
        .spawn_captured();
    server.wait_for_output("listening");

    env.write("token", TOKEN);
    let service = "[service.echo]\nhosts = 'echo.test'\ninject = 'bearer'\ntoken.file = 'token'";
    let sandbox =
        engine.create_sandbox(&env.write_policy_with_routes(service, &[("echo.test", PORT)]));
    build_python_command(&sandbox, client)
        .assert_success()
        .stdout
}

#[test]
fn grpc_client_streams_bidirectionally_with_trailers() {
    let server = r#"
import concurrent.futures, grpc, pathlib, sys
_, certificate, key, port, token = sys.argv
def chat(messages, context):
    if dict(context.invocation_metadata()).get("authorization") != f"Bearer {token}":
        context.abort(grpc.StatusCode.UNAUTHENTICATED, "wrong token")
    for message in messages:
        if message == b"fail":
            context.abort(grpc.StatusCode.NOT_FOUND, "as asked")
        yield message.upper()
    context.set_trailing_metadata([("farewell", "bye")])
methods = {"Chat": grpc.stream_stream_rpc_method_handler(chat)}
handler = grpc.method_handlers_generic_handler("Echo", methods)
server = grpc.server(concurrent.futures.ThreadPoolExecutor(), [handler])
pair = (pathlib.Path(key).read_bytes(), pathlib.Path(certificate).read_bytes())
server.add_secure_port(f"127.0.0.1:{port}", grpc.ssl_server_credentials([pair]))
server.start()
print("listening")
server.wait_for_termination()
"#;
    let client = r#"
import grpc, os, queue
key = os.environ["ECHO_TOKEN"]
chat = grpc.secure_channel("echo.test", grpc.ssl_channel_credentials()).stream_stream("/Echo/Chat")
metadata = [("authorization", f"Bearer {key}")]
outbox = queue.Queue()
call = chat(iter(outbox.get, None), metadata=metadata)
for word in [b"one", b"two"]:
    outbox.put(word)
    print(next(call).decode())
outbox.put(None)
print(list(call), dict(call.trailing_metadata())["farewell"])
call = chat(iter([b"fail"]), metadata=metadata)
print(call.code().name, call.details())
call = chat(iter([]), metadata=metadata + [("note", key)])
print(call.code().name, "placeholder was found" in call.details())
"#;
    assert_eq!(
        run_server_and_client(server, client),
        "ONE\nTWO\n[] bye\nNOT_FOUND as asked\nPERMISSION_DENIED True\n"
    );
}

#[test]
fn websocket_closes_on_frame_with_placeholder() {
    let server = r#"
import ssl, sys
from websockets.sync.server import serve
_, certificate, key, port, token = sys.argv
def check(connection, request):
    if request.headers.get("Authorization") != f"Bearer {token}":
        return connection.respond(401, "wrong token")
def echo(connection):
    for message in connection:
        connection.send(message.upper())
tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain(certificate, key)
with serve(echo, "127.0.0.1", int(port), ssl=tls, process_request=check) as server:
    print("listening")
    server.serve_forever()
"#;
    let client = r#"
import os, websockets
from websockets.sync.client import connect
key = os.environ["ECHO_TOKEN"]
headers = {"Authorization": f"Bearer {key}"}
with connect("wss://echo.test/", additional_headers=headers, open_timeout=None) as socket:
    socket.send("one")
    print(socket.recv())
    socket.send([b"a" * 200_000, b"b"])
    print(socket.recv() == b"A" * 200_000 + b"B")
    socket.send(key)
    try:
        print(socket.recv())
    except websockets.ConnectionClosed as closed:
        print(closed.rcvd.code)
"#;
    assert_eq!(run_server_and_client(server, client), "ONE\nTrue\n1008\n");
}
