use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

use super::*;
use interceptor_proxy::sandbox::authority::generate_authority;

const SNOWFLAKE: &str = r#"
    [service.snowflake]
    account = "acme-analytics"
    role = "ANALYST"
    token = { file = "token" }
"#;
const GITHUB: &str = "[service.github]\ntoken = { file = 'token' }\n";

struct Fixture(TempDir);

impl Fixture {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    fn write_kit(&self, dir: &str, policy: &str) -> Result<BTreeMap<String, String>> {
        fs::write(self.path("policy.toml"), policy).unwrap();
        let policy = crate::policy_file::load_policy(&self.path("policy.toml")).unwrap();
        let names = policy.services.iter().map(|service| service.name.clone());
        let authority = generate_authority("box").unwrap();
        let mut accounts = BTreeMap::new();
        for service in &policy.services {
            if let ServiceKind::Snowflake(settings) = &service.kind {
                let account = settings.account.clone().unwrap();
                accounts.insert(service.name.clone(), (account, settings.token_kind));
            }
        }
        let kit = Kit {
            ca_pem: &authority.certificate,
            placeholders: &names
                .map(|name| (name, Placeholder::random("ph_")))
                .collect(),
            policy: &policy,
            accounts: &accounts,
            databases: &Default::default(),
        };
        let owner = rustix::process::geteuid().as_raw();
        kit.write(&self.path(dir), &self.path(dir), Some(owner))
    }
}

fn run_shell(script: &str, kit: &Path) -> String {
    let mut shell = Command::new("sh");
    shell.arg("-ec").arg(format!(". ./env.sh; {script}"));
    let output = shell.current_dir(kit).env("HOME", kit).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn snowflake_kit_has_variables_and_private_default_connection() {
    let fixture = Fixture::new();
    let env = fixture.write_kit("kit", SNOWFLAKE).unwrap();
    assert_eq!(env["SNOWFLAKE_ACCOUNT"], "acme-analytics");
    assert_eq!(
        env["SNOWFLAKE_HOST"],
        "acme-analytics.snowflakecomputing.com"
    );
    assert_eq!(fixture.read("kit/snowflake.token"), env["SNOWFLAKE_TOKEN"]);
    let connections: toml::Table = fixture.read("kit/connections.toml").parse().unwrap();
    assert_eq!(connections["default"]["role"].as_str(), Some("ANALYST"));
    let mode = fs::metadata(fixture.path("kit/connections.toml"))
        .unwrap()
        .mode();
    assert_eq!(mode & 0o777, 0o600);
}

#[test]
fn snowflake_kit_has_password_and_configured_defaults() {
    let fixture = Fixture::new();
    let defaults = "\nwarehouse = 'APP_WH'\ndatabase = 'SHOP'";
    let env = fixture
        .write_kit("kit", &format!("{SNOWFLAKE}{defaults}"))
        .unwrap();
    assert_eq!(env["SNOWFLAKE_PASSWORD"], env["SNOWFLAKE_TOKEN"]);
    assert_eq!(env["SNOWFLAKE_WAREHOUSE"], "APP_WH");
    assert!(!env.contains_key("SNOWFLAKE_SCHEMA"));
    let connections: toml::Table = fixture.read("kit/connections.toml").parse().unwrap();
    assert_eq!(connections["default"]["database"].as_str(), Some("SHOP"));
}

#[test]
fn shell_and_git_read_kit_with_special_characters_in_path() {
    let fixture = Fixture::new();
    let dir = "a kit's $path";
    let env = fixture.write_kit(dir, GITHUB).unwrap();
    assert_eq!(
        run_shell("printf %s \"$SSL_CERT_FILE\"", &fixture.path(dir)),
        env["SSL_CERT_FILE"]
    );
    let found = run_shell(
        "echo url=https://github.com/a/b | git credential fill",
        &fixture.path(dir),
    );
    let placeholder = fixture.read(&format!("{dir}/github.token"));
    assert!(
        found.contains(&format!("password={placeholder}\n")),
        "{found}"
    );
}

#[test]
fn bundle_includes_other_roots_only_with_tcp_passthrough() {
    let fixture = Fixture::new();
    let private = rcgen::generate_simple_self_signed(["corp".to_owned()]).unwrap();
    let with_key = private.cert.pem() + &private.signing_key.serialize_pem();
    fs::write(fixture.path("corp.pem"), with_key).unwrap();
    let upstream = "[upstream]\nca_file = 'corp.pem'\n";

    fixture.write_kit("kit", upstream).unwrap();
    assert_eq!(fixture.read("kit/bundle.pem"), fixture.read("kit/ca.pem"));

    fixture
        .write_kit(
            "kit",
            &format!("{upstream}[allow]\ntcp = ['db.example.com:5432']"),
        )
        .unwrap();
    let bundle = fixture.read("kit/bundle.pem");
    assert!(bundle.starts_with(&fixture.read("kit/ca.pem")));
    assert!(bundle.ends_with(&private.cert.pem()));
    let system = rustls_native_certs::load_native_certs().certs.len();
    assert_eq!(bundle.matches("-----BEGIN").count(), system + 2);
}

#[test]
fn update_and_removal_preserve_unlisted_files() {
    let fixture = Fixture::new();
    fixture.write_kit("kit", SNOWFLAKE).unwrap();
    fs::write(fixture.path("kit/notes"), "user data").unwrap();
    fixture.write_kit("kit", GITHUB).unwrap();
    assert!(
        fixture.path("kit/github.token").exists() && !fixture.path("kit/snowflake.token").exists()
    );

    remove(&fixture.path("kit")).unwrap();
    assert_eq!(fs::read_dir(fixture.path("kit")).unwrap().count(), 1);
    let error = fixture.write_kit("kit", GITHUB).unwrap_err();
    assert!(format!("{error:#}").contains("\"notes\""), "{error:#}");
    remove(&fixture.path("kit")).unwrap();
    assert_eq!(fixture.read("kit/notes"), "user data");

    fixture.write_kit("alone", GITHUB).unwrap();
    remove(&fixture.path("alone")).unwrap();
    assert!(!fixture.path("alone").exists());
}

#[test]
fn write_does_not_follow_symlinks() {
    let fixture = Fixture::new();
    fs::create_dir(fixture.path("elsewhere")).unwrap();
    symlink(fixture.path("elsewhere"), fixture.path("link")).unwrap();
    for dir in ["link", "link/", "link/."] {
        assert!(fixture.write_kit(dir, GITHUB).is_err(), "{dir}");
    }

    fixture.write_kit("kit", GITHUB).unwrap();
    fs::remove_file(fixture.path("kit/env")).unwrap();
    symlink(fixture.path("elsewhere/victim"), fixture.path("kit/env")).unwrap();
    fixture.write_kit("kit", GITHUB).unwrap();
    assert_eq!(fs::read_dir(fixture.path("elsewhere")).unwrap().count(), 0);
}

#[test]
fn each_snowflake_service_gets_named_connection() {
    let format_service = |name: &str| {
        format!(
            "[service.{name}]\npreset = 'snowflake'\naccount = 'acme-{name}'\n\
             token_type = 'pat'\ntoken.file = 'token'\n"
        )
    };
    let fixture = Fixture::new();
    for (policy, default_name, connection_count) in [
        (format_service("eu") + SNOWFLAKE, "snowflake", 3),
        (format_service("us") + &format_service("eu"), "eu", 3),
        (
            format_service("default") + &format_service("eu"),
            "default",
            2,
        ),
    ] {
        let env = fixture.write_kit("kit", &policy).unwrap();
        let connections: toml::Table = fixture.read("kit/connections.toml").parse().unwrap();
        assert_eq!(connections.len(), connection_count);
        assert_eq!(connections["default"], connections[default_name]);
        for key in ["account", "host", "authenticator", "token"] {
            let value = &env[&format!("SNOWFLAKE_{}", key.to_uppercase())];
            assert_eq!(connections["default"][key].as_str().unwrap(), value);
        }
        let eu = &connections["eu"];
        assert_eq!(eu["account"].as_str(), Some("acme-eu"));
        assert_eq!(eu["token"].as_str().unwrap(), env["EU_TOKEN"]);
        assert_eq!(
            eu["authenticator"].as_str(),
            Some("programmatic_access_token")
        );
        assert!(eu.get("role").is_none());
    }
}
