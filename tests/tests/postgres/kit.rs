//! The variables and files that a workload sees, and the commands that read a policy.

use std::fs;

use interceptor_tests::postgres::ENCODED_PASSWORD;

use super::*;

#[test]
fn kit_has_url_and_variables_with_placeholder() {
    let env = TestEnv::new();
    let engine = Engine::start(&env);
    let url = format!(
        "postgresql+asyncpg://a%40b:{ENCODED_PASSWORD}@{HOST}:6543/shop\
         ?sslmode=require&schema=store&sslpassword=hunter2"
    );
    let sandbox = engine.create_sandbox(&write_policy(&env, &url, PORT));
    let placeholder = sandbox.env("PGPASSWORD");
    let url = format!("postgresql+asyncpg://a%40b:{placeholder}@{HOST}:6543/shop?schema=store");
    for (variable, expected) in [
        ("DATABASE_URL", &*url),
        ("POSTGRES_URL", &url),
        ("PGHOST", HOST),
        ("PGPORT", "6543"),
        ("PGUSER", "a@b"),
        ("PGDATABASE", "shop"),
    ] {
        assert_eq!(sandbox.env(variable), expected);
    }
    for directory in [sandbox.kit().to_owned(), engine.state_dir()] {
        let mut search = env.command("grep");
        search.args(["-rlF", "-e", PASSWORD, "-e", ENCODED_PASSWORD]);
        assert_eq!(search.arg(directory).run_to_exit().stdout, "");
    }
}

#[test]
fn attach_reports_unusable_token_without_quoting_it() {
    let env = TestEnv::new();
    let (engine, sandbox) = (Engine::start(&env), Sandbox::new(&env));
    for (token, expected) in [
        ("hunter2", "needs `host` and `user`"),
        (
            "postgres://app:a/hunter2@db.example.com/shop",
            "percent-encode",
        ),
        ("postgres://app:hunter2@localhost/shop", "connect_to"),
    ] {
        let mut attach = engine.attach_command(&sandbox, &write_policy(&env, token, 1));
        let stderr = attach.assert_failure().stderr;
        assert!(
            stderr.contains(expected) && !stderr.contains("hunter2"),
            "{stderr}"
        );
    }
}

#[test]
fn run_masks_url_in_dotenv_file() {
    let env = TestEnv::new();
    let _server = Postgres::start(&env);
    let url = postgres::format_url("app");
    let dotenv =
        format!("DATABASE_URL=\"{url}\"\nDIRECT_URL={url}?sslmode=require\nP='{PASSWORD}'\n");
    let service = "[service.postgres]\ntoken = { dotenv = 'work/.env', key = 'DATABASE_URL' }";
    let file = env.write("work/.env", &dotenv);
    let policy = env.write_policy_with_routes(service, &[(HOST, PORT)]);
    let script = r#"cat .env; . ./.env; for url in "$DATABASE_URL" "$DIRECT_URL"; do
                    "$0" -Atc 'SELECT user' "$url"; done"#;
    let output = (env.run_command(&policy, &[programs::MOUNT]))
        .args(["sh", "-c", script])
        .arg(postgres::find_program("psql"))
        .assert_success();
    assert!(output.stdout.ends_with("\napp\napp\n"), "{output:?}");
    // The random placeholder can contain "real" alone.
    for password_start in ["real p", "real%20p"] {
        assert!(!output.stdout.contains(password_start), "{output:?}");
    }
    assert_eq!(fs::read_to_string(file).unwrap(), dotenv);
}

#[test]
fn check_explains_connection_url() {
    let env = TestEnv::new();
    let policy = format!("{URL_SERVICE}\nhost = '{HOST}'\nuser = 'app'\ndatabase = 'shop'");
    let check = |policy: &str, url: &[&str]| {
        let file = env.write("policy.toml", policy);
        (env.interceptor(&["check"]).arg(file).args(url)).run_to_exit()
    };
    let summary = "postgres: db.example.com:5432; placeholder in POSTGRES_URL, DATABASE_URL";
    assert!(check(&policy, &[]).stdout.contains(summary));

    let output = check(&policy, &[&postgres::format_url("app")]);
    assert!(
        output
            .stdout
            .starts_with("allowed    to db.example.com:5432")
    );
    assert!(!output.stdout.contains("real") && !output.stdout.contains("\nif"));
    let other_url = postgres::format_url("reader");
    assert_eq!(check(&policy, &[&other_url]).status.code(), Some(3));
    assert!(check(URL_SERVICE, &[&other_url]).stdout.contains("\nif "));
}
