//! What a sandbox makes the engine write to stderr is bounded, and never blocks a worker.

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::fs::OpenOptionsExt;

use interceptor_tests::*;
use nix::fcntl::OFlag;
use nix::sys::stat::Mode;

const HOST: &str = "api.example.com";
const PREFACE_AND_SETTINGS: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";
const PING_ACK: &[u8] = b"\0\0\x08\x06\x01\0\0\0\0unwanted";
const PING: &[u8] = b"\0\0\x08\x06\0\0\0\0\0lastping";

#[test]
fn ping_ack_flood_logs_bounded_lines_while_stderr_is_full() {
    let env = TestEnv::new();
    let api = MockServer::tls(&env, &[HOST]).respond_with(|_| text(200, "hello"));
    let fifo_path = env.path("stderr");
    nix::unistd::mkfifo(&fifo_path, Mode::S_IRWXU).unwrap();
    let mut options = File::options();
    options
        .read(true)
        .write(true)
        .custom_flags(OFlag::O_NONBLOCK.bits());
    let mut fifo = options.open(&fifo_path).unwrap();
    let mut engine = Engine::start_with(&env, |serve| {
        let mut shell = env.command("sh");
        shell.args(["-c", r#"exec "$@" 2>"$0""#]).arg(&fifo_path);
        shell.arg(serve.get_program()).args(serve.get_args());
        *serve = shell;
    });
    let sandbox =
        engine.create_sandbox(&env.write_policy(&format!("allow.hosts = '{HOST}'"), &[&api]));
    while fifo.write(b"\n").is_ok() {}

    let mut stream = sandbox.tls(HOST, &["h2"]).unwrap();
    let frames = [PREFACE_AND_SETTINGS, &PING_ACK.repeat(200_000), PING].concat();
    stream.write_all(&frames).unwrap();
    stream.flush().unwrap();
    let mut received = Vec::new();
    while !received.ends_with(b"lastping") {
        let mut byte = [0];
        stream.read_exact(&mut byte).unwrap();
        received.extend(byte);
    }
    drop(stream);
    assert_eq!(sandbox.http1(HOST).get("/").text(), "hello");

    let reader = File::open(&fifo_path).unwrap();
    drop(fifo);
    let reading = std::thread::spawn(|| std::io::read_to_string(reader).unwrap());
    assert!(engine.stop().status.success());
    let stderr = reading.join().unwrap();
    let stderr = Vec::from_iter(stderr.lines().filter(|line| !line.is_empty())).join("\n");
    let warning_count = stderr.matches("PING ack").count();
    assert!(
        (1..1000).contains(&warning_count),
        "{warning_count} warnings"
    );
    assert!(stderr.contains("repeated warnings from h2"), "{stderr}");
    assert!(stderr.contains("stopping"), "{stderr}");
}
