//! Real drivers, configured by the kit alone.

use super::*;

const MISUSE: &str = "interceptor refused the request (placeholder_misuse)";

/// Runs the Python `script`, and asserts that it has stored no placeholder.
fn run_python(script: &str) {
    let env = TestEnv::new();
    let (server, engine) = (Postgres::start(&env), Engine::start(&env));
    let sandbox = create_sandbox(&env, &engine);
    let mut command = sandbox.command(programs::bin("postgres-python", "python"));
    command.args(["-c", script]).assert_success();
    assert_no_placeholder_is_stored(&server, &engine);
}

fn assert_no_placeholder_is_stored(server: &Postgres, engine: &Engine) {
    let counts =
        "SELECT count(*) > 0, count(*) FILTER (WHERE name LIKE '%placeholder%') FROM items";
    assert_eq!(server.query(counts), "t|0");
    (engine.audit()).wait_for(|event| event["reason"] == "placeholder_misuse");
}

#[test]
fn psycopg_works() {
    run_python(include_str!("../../drivers/with_psycopg.py"));
}

#[test]
fn asyncpg_works() {
    run_python(include_str!("../../drivers/with_asyncpg.py"));
}

#[test]
fn sqlalchemy_works() {
    run_python(include_str!("../../drivers/with_sqlalchemy.py"));
}

#[test]
fn node_postgres_works() {
    let env = TestEnv::new();
    let (server, engine) = (Postgres::start(&env), Engine::start(&env));
    let script = include_str!("../../drivers/with_node_postgres.mjs");
    (create_sandbox(&env, &engine).command("node"))
        .arg(env.write("with_node_postgres.mjs", script))
        .env("NODE_PATH", programs::node_modules("node-postgres"))
        .assert_success();
    assert_no_placeholder_is_stored(&server, &engine);
}

#[test]
fn psql_shows_refusal_and_results_are_not_scanned() {
    let env = TestEnv::new();
    let (server, engine) = (Postgres::start(&env), Engine::start(&env));
    let sandbox = create_sandbox(&env, &engine);
    let placeholder = sandbox.env("PGPASSWORD");
    let mut command = psql(&sandbox, "", "BEGIN; CREATE TABLE items (name text)");
    command.args(["-c", &format!("SELECT '{placeholder}'")]);
    let output = (command.args(["-c", "COMMIT", "-c", "SELECT 1"])).assert_success();
    assert!(
        output.stderr.contains(MISUSE) && output.stdout == "1\n",
        "{output:?}"
    );
    let long_sql = format!("SELECT {:>50000}", format!("'{placeholder}'"));
    let expected = format!("FATAL:  42501: {MISUSE}");
    assert_refused(&mut psql(&sandbox, "", &long_sql), &expected);
    assert_eq!(server.query("SELECT to_regclass('items')"), "");

    let guess = format!("SELECT '{PASSWORD}'");
    assert_eq!(query(&sandbox, "", &guess), PASSWORD);
}

#[test]
fn large_messages_stream_in_flat_memory() {
    const MESSAGE_BYTES: u64 = 48 << 20;
    let env = TestEnv::new();
    let (_server, mut engine) = (Postgres::start(&env), Engine::start(&env));
    let sandbox = create_sandbox(&env, &engine);
    query(&sandbox, "", "SELECT 1");
    engine.process().reset_peak_memory();
    let initial_bytes = engine.process().read_memory_bytes("VmHWM");
    let script = format!(
        "import psycopg
value = 'x y' * ({MESSAGE_BYTES} // 3)
assert psycopg.connect().execute('SELECT %s::text', [value]).fetchone() == (value,)"
    );
    let mut command = sandbox.command(programs::bin("postgres-python", "python"));
    command.args(["-c", &script]).assert_success();
    assert!(engine.process().read_peak_growth(initial_bytes) < MESSAGE_BYTES / 3);
}
