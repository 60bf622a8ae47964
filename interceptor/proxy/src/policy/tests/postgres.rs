use proptest::prelude::*;

use super::*;

const SERVICE: &str = "[service.postgres]\ntoken.env = 'T'\n";

fn parse_token(keys: &str, token: &str) -> Result<PostgresCredential, String> {
    match &parse_policy(&format!("{SERVICE}{keys}")).services[0].kind {
        ServiceKind::Postgres(settings) => settings.parse_token(token).map_err(|it| it.to_string()),
        _ => panic!("it is not a PostgreSQL service"),
    }
}

#[test]
fn token_and_keys_determine_url() {
    let keys = "host = 'db.test:6543'\nuser = 'app'";
    for (keys, token, expected) in [
        (keys, "a://b", "postgresql://app:P@db.test:6543/app"),
        (
            keys,
            "postgres://:x@db.test:6543/d",
            "postgres://app:P@db.test:6543/d",
        ),
        (
            "",
            "postgres://u:p@ss@DB.test",
            "postgres://u:P@db.test:5432/u",
        ),
        (
            "database = 'd'",
            "postgres://u:x@[2001:db8::1]/",
            "postgres://u:P@[2001:db8::1]:5432/d",
        ),
    ] {
        assert_eq!(
            parse_token(keys, token).unwrap().target.format_url("P"),
            expected
        );
    }
}

#[test]
fn invalid_token_error_names_cause_without_quoting_it() {
    for (keys, token, expected) in [
        ("host = 'db.test'", "hunter2", "`host` and `user`"),
        (
            "host = 'db.test'",
            "postgres://u:hunter2@db.test:1/d",
            "`host`",
        ),
        ("user = 'app'", "postgres://u:hunter2@db.test/d", "`user`"),
        (
            "database = 'b'",
            "postgres://u:hunter2@db.test/d",
            "`database`",
        ),
        ("", "postgres://u@db.test/d", "no password"),
        ("", "postgres://u:a@b/hunter2@db.test/d", "ambiguous"),
        ("", "postgres://u:hunter2@db.test/d?a=b@c.test", "ambiguous"),
        ("", "postgres://u:hunter2@a.test,b.test/d", "one host"),
        ("", "postgres://u:hunter2%00@db.test/d", "control character"),
        (
            "",
            "postgres://u:x@db.test/d?password=hunter2",
            "`password`",
        ),
    ] {
        let error = parse_token(keys, token).err().unwrap();
        assert!(
            error.contains(expected) && !error.contains("hunter2"),
            "{error}"
        );
    }
}

#[test]
fn invalid_postgres_policy_names_key() {
    for (keys, expected) in [
        (
            "hosts = 'db.test'",
            "postgres.hosts: a PostgreSQL service has only",
        ),
        ("role = 'admin'", "postgres.role: "),
        ("host = 'localhost'", "connect_to"),
        (
            "host = 'db.test'\n[allow]\ntcp = 'db.test:5432'",
            "belongs to service",
        ),
        ("[service.api]\nhost = 'a.test'", "did you mean `hosts`?"),
    ] {
        let error = format!("{SERVICE}{keys}").parse::<Policy>().unwrap_err();
        assert!(error.to_string().contains(expected), "{error}");
    }
}

#[test]
fn http_service_keeps_postgres_name_and_variables() {
    let policy = parse_policy(&format!(
        "{SERVICE}hosts = 'a.test'\ninject = 'bearer'\nenv = 'DATABASE_URL'
         [service.main-db]\npreset = 'postgres'\ntoken.env = 'T'"
    ));
    let find = |name| policy.services.iter().find(|it| &*it.name == name).unwrap();
    assert_eq!(get_http_settings(find("postgres")).hosts.len(), 1);
    assert_eq!(find("main-db").env, ["MAIN_DB_URL", "PGPASSWORD"]);
}

proptest! {
    #![proptest_config(create_seeded_config())]

    #[test]
    fn formatted_url_parses_to_same_login(parts in proptest::array::uniform3("[ -~é]{1,10}")) {
        let [user, password, database] = parts;
        let mut target = parse_token("", "postgres://u:x@db.test").unwrap().target;
        (target.user, target.database) = (user, database);
        let credential = parse_token("", &target.format_url(&password)).unwrap();
        prop_assert_eq!((credential.target, &*credential.password), (target, &password));
    }
}
