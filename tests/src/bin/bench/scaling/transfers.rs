//! Data that the engine scans and relays unchanged: encoded responses, git pushes, a guest's
//! downloads, and PostgreSQL's statements and results.

use std::fs;
use std::io::Write;

use bytes::Bytes;
use flate2::Compression;
use flate2::write::ZlibEncoder;
use interceptor_tests::postgres::{self, Postgres};
use interceptor_tests::{CommandExt, Engine, Sandbox, TestEnv};

use super::{BYTE_STEPS, BYTE_STEPS_TEXT, Connection, Step, Workload, measure_feature};
use crate::cases::{self, Case, Headers, Payload};
use crate::harness::BenchHarness;
use crate::report::Row;

/// Each content encoding, and the command that applies it. No common command writes `deflate`.
const ENCODINGS: [(Headers, Option<&str>); 4] = [
    (&[("content-encoding", "gzip")], Some("gzip")),
    (&[("content-encoding", "deflate")], None),
    (
        &[("content-encoding", "br")],
        Some("brotli --quality=5 --lgwin=22"),
    ),
    (&[("content-encoding", "zstd")], Some("zstd")),
];
/// The commands of a push may have `parsed_body_bytes`, which is about 9,000 refs.
const REF_STEPS: [Step; 3] = [(50, 200), (500, 50), (5000, 5)];

pub fn measure(harness: &BenchHarness) -> Vec<Row> {
    let mut rows = measure_postgres(harness);
    rows.extend(ENCODINGS.map(|(headers, command)| measure_encoding(harness, headers, command)));
    rows.extend(measure_pushes(harness));
    rows.push(measure_guest(harness));
    rows
}

/// Returns a workload that sends `case` from `sandbox`, and compares each reply.
fn prepare_case<'a>(harness: &'a BenchHarness, sandbox: Sandbox, case: Case) -> Workload<'a> {
    let mut connection = Connection::open(sandbox, case.host);
    Box::new(move |count| {
        for _ in 0..count {
            let reply = connection.send_case(harness, &case, None);
            assert!(reply.body == case.reply, "a corrupt reply to {}", case.path);
        }
    })
}

fn measure_encoding(harness: &BenchHarness, headers: Headers, command: Option<&str>) -> Row {
    let title = format!("A `{}` response of {BYTE_STEPS_TEXT} decoded", headers[0].1);
    measure_feature(harness, &title, BYTE_STEPS, |engine, size| {
        let reply = compress(harness.env, &cases::generate_records(size), command);
        let case = Case {
            reply_headers: headers,
            ..cases::api_get("/records", reply.into())
        };
        prepare_case(
            harness,
            engine.create_sandbox(&harness.write_policy("")),
            case,
        )
    })
}

fn compress(env: &TestEnv, text: &str, command: Option<&str>) -> Vec<u8> {
    let Some(command) = command else {
        let mut encoder = ZlibEncoder::new(Vec::new(), Compression::default());
        encoder.write_all(text.as_bytes()).unwrap();
        return encoder.finish().unwrap();
    };
    env.write("decoded", text);
    let script = format!("{command} <decoded >encoded");
    env.command("sh").args(["-c", &script]).assert_success();
    fs::read(env.path("encoded")).unwrap()
}

fn measure_pushes(harness: &BenchHarness) -> [Row; 2] {
    let prepare = |engine: &Engine, ref_count, pack_size| {
        let policy = harness.write_policy("git_push = ['refs/heads/agent/*']");
        let case = Case {
            headers: &[("content-type", "application/x-git-receive-pack-request")],
            payload: Payload::Exact(format_push(ref_count, pack_size)),
            ..cases::api_get(
                "/acme/app.git/git-receive-pack",
                "000eunpack ok\n0000".into(),
            )
        };
        prepare_case(harness, engine.create_sandbox(&policy), case)
    };
    let size_title = format!("A git push with a pack of {BYTE_STEPS_TEXT}");
    let count_title = "A git push of 50 / 500 / 5,000 refs";
    [
        measure_feature(harness, &size_title, BYTE_STEPS, |engine, size| {
            prepare(engine, 1, size)
        }),
        measure_feature(harness, count_title, REF_STEPS, |engine, count| {
            prepare(engine, count, 0)
        }),
    ]
}

/// Returns the body of a push. The engine doesn't parse a pack, so random bytes represent one.
fn format_push(ref_count: usize, pack_size: usize) -> Bytes {
    let commands = (0..ref_count).map(|index| {
        let capabilities = if index == 0 { "\0 report-status" } else { "" };
        let line = format!(
            "{:040} {:040x} refs/heads/agent/task-{index}{capabilities}",
            0,
            index + 1
        );
        format!("{:04x}{line}", line.len() + 4)
    });
    let head = commands.collect::<String>() + "0000PACK";
    [head.as_bytes(), &cases::generate_random_bytes(pack_size)]
        .concat()
        .into()
}

fn measure_guest(harness: &BenchHarness) -> Row {
    let title = format!("A guest's download of {BYTE_STEPS_TEXT}");
    measure_feature(harness, &title, BYTE_STEPS, |engine, size| {
        let mut guest = Sandbox::behind_veth(harness.env);
        engine.attach(&mut guest, &harness.write_policy(""), &[]);
        let case = cases::api_get("/archive", cases::generate_random_bytes(size));
        prepare_case(harness, guest, case)
    })
}

fn measure_postgres(harness: &BenchHarness) -> Vec<Row> {
    const ROW_BYTES: usize = 100;
    let env = harness.env;
    let _server = Postgres::start(env);
    let policy = crate::postgres::write_policy(env);
    let prepare = |engine: &Engine, statement: String| -> Workload<'_> {
        let sandbox = engine.create_sandbox(&policy);
        let file = env.write(env.unique_name("statement"), statement);
        Box::new(move |count| {
            let mut psql = sandbox.command(postgres::find_program("psql"));
            psql.args(["--no-align", "--set=ON_ERROR_STOP=1", "--output=/dev/null"]);
            psql.args(vec![format!("--file={}", file.display()); count]);
            psql.assert_success();
        })
    };
    let result_title = format!("A PostgreSQL result of {BYTE_STEPS_TEXT}");
    let statement_title = format!("A PostgreSQL statement of {BYTE_STEPS_TEXT}");
    vec![
        measure_feature(harness, &result_title, BYTE_STEPS, |engine, size| {
            let row_count = size / ROW_BYTES;
            let columns = "n, md5(n::text), repeat('text ', 9)";
            prepare(
                engine,
                format!("SELECT {columns} FROM generate_series(1, {row_count}) n"),
            )
        }),
        measure_feature(harness, &statement_title, BYTE_STEPS, |engine, size| {
            prepare(
                engine,
                format!("SELECT length('{}')", cases::generate_records(size)),
            )
        }),
    ]
}
