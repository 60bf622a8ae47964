//! One sandbox's latency while another floods the engine.
//!
//! The neighbor's client and upstream are real-time threads that block in system calls. They
//! preempt the flooder, which may share their core, so their latency is the engine's.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use interceptor_tests::floods::{FLOODS, FloodServers};
use interceptor_tests::{CommandExt, Sandbox, TestEnv, api};
use rustls::{ServerConfig, ServerConnection, StreamOwned};

use crate::harness::BenchHarness;
use crate::report::Row;
use crate::samples::{Samples, to_millis};

const BODY_BYTES: usize = 1000;
const REQUEST_INTERVAL: Duration = Duration::from_millis(1);
/// Under 1% of the calls include the handshakes of a new connection.
const REQUESTS_PER_CONNECTION: usize = 200;
/// The flood's own start is not measured, so that it can't dilute the percentile.
const WARM_UP: Duration = Duration::from_millis(100);

/// Gives the calling thread, and the threads that it starts, priority over all ordinary threads.
fn set_real_time_priority() {
    let thread_id = nix::unistd::gettid().to_string();
    Command::new("chrt")
        .args(["--fifo", "--pid", "1", &thread_id])
        .assert_success();
}

/// Reads one HTTP message with a body of [`BODY_BYTES`], and returns its head.
fn read_message(reader: &mut impl BufRead) -> io::Result<String> {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") && reader.read_line(&mut head)? > 0 {}
    if head.starts_with("POST ") || head.starts_with("HTTP/1.1 200 ") {
        reader.read_exact(&mut [0; BODY_BYTES])?;
    }
    Ok(head)
}

fn format_message(head: &str) -> String {
    format!(
        "{head}\r\nContent-Length: {BODY_BYTES}\r\n\r\n{}",
        " ".repeat(BODY_BYTES)
    )
}

fn serve_connection(socket: TcpStream, config: Arc<ServerConfig>) -> io::Result<()> {
    socket.set_nodelay(true)?;
    let mut stream = BufReader::new(StreamOwned::new(
        ServerConnection::new(config).unwrap(),
        socket,
    ));
    let response = format_message("HTTP/1.1 200 OK");
    while read_message(&mut stream)?.contains(api::TOKEN) {
        stream.get_mut().write_all(response.as_bytes())?;
    }
    Ok(())
}

/// Starts the neighbor's upstream, and returns its port.
fn start_upstream(env: &TestEnv) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let config = Arc::new(env.ca().tls_server(&[api::HOST]));
    thread::spawn(move || {
        set_real_time_priority();
        for socket in listener.incoming().flatten() {
            let config = config.clone();
            thread::spawn(move || serve_connection(socket, config));
        }
    });
    port
}

/// Returns the p99, in milliseconds, of the calls that `sandbox` makes while `load` runs.
fn measure_p99(sandbox: &Sandbox, load: impl FnOnce() + Send) -> f64 {
    let request = format_message(&format!(
        "POST / HTTP/1.1\r\nHost: {}\r\nAuthorization: {}",
        api::HOST,
        api::bearer_header(sandbox)
    ));
    thread::scope(|scope| {
        let loading = scope.spawn(load);
        let measuring = scope.spawn(move || {
            set_real_time_priority();
            thread::sleep(WARM_UP);
            let mut latencies = Vec::new();
            while latencies.is_empty() || !loading.is_finished() {
                let mut stream = BufReader::new(sandbox.tls(api::HOST, &[]).unwrap());
                for _ in 0..REQUESTS_PER_CONNECTION {
                    let start = Instant::now();
                    stream.get_mut().write_all(request.as_bytes()).unwrap();
                    let head = read_message(&mut stream).unwrap();
                    latencies.push(to_millis(start.elapsed()));
                    assert!(head.starts_with("HTTP/1.1 200 "), "{head:?}");
                    thread::sleep(REQUEST_INTERVAL);
                }
            }
            Samples::from_iter(latencies).quantile(0.99)
        });
        measuring.join().unwrap()
    })
}

pub fn measure(harness: &BenchHarness) -> Vec<Row> {
    let (env, duration) = (harness.env, 2 * harness.run_duration());
    let (servers, engine) = (FloodServers::start(env), harness.engine());
    let token = env.write(env.unique_name("token"), api::TOKEN);
    let service = format!(
        "[service.api]\nhosts = ['{}']\ninject = 'bearer'\nenv = 'API_KEY'\ntoken.file = {token:?}",
        api::HOST
    );
    let policy = env.write_policy_with_routes(&service, &[(api::HOST, start_upstream(env))]);
    let neighbor = engine.engine.create_sandbox(&policy);
    let flooder_policy = servers.write_policy(env);

    let floods = Vec::from_iter([None].into_iter().chain(FLOODS.iter().map(Some)));
    let results = harness.interleave(&floods, |flood| {
        let Some(flood) = flood else {
            return measure_p99(&neighbor, || thread::sleep(duration));
        };
        // Detaching it ends the work that the flood has left queued.
        let flooder = engine.engine.create_sandbox(&flooder_policy);
        let p99 = measure_p99(&neighbor, || flood.run(env, &flooder, duration));
        engine.engine.detach(&flooder, &[]);
        p99
    });
    let get_median = |samples: &[f64]| Samples::from_iter(samples.iter().copied()).median();
    let quiet_p99 = get_median(&results[0]);
    let max_p99 = ((2.0 * quiet_p99).max(quiet_p99 + 2.0) * 100.0).floor() / 100.0;
    let (worst_flood, worst_samples) = (FLOODS.iter().zip(&results[1..]))
        .inspect(|(flood, samples)| eprintln!("{}: {:.2} ms", flood.name, get_median(samples)))
        .max_by(|left, right| get_median(left.1).total_cmp(&get_median(right.1)))
        .unwrap();
    let title = format!(
        "A neighbor's p99 under the worst of {} floods (ms)",
        FLOODS.len()
    );
    vec![
        Row::from_samples("A neighbor's p99 with no flood (ms)", results[0].clone()),
        Row::from_samples(title, worst_samples.clone())
            .with_note(worst_flood.name)
            .with_max_value(max_p99),
    ]
}
