//! A real PostgreSQL server and a real PgBouncer, both with TLS. Their ports are fixed, so a test
//! environment can have one of each.

use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::net::TcpStream;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::{CommandExt, NOBODY, Process, TestEnv, programs};

/// The name in the certificates of both servers.
pub const HOST: &str = "db.example.com";
pub const PORT: u16 = 15432;
pub const PGBOUNCER_PORT: u16 = 16432;
/// The password of every role. It needs escapes in a URL.
pub const PASSWORD: &str = "real p@ss/word#1";
/// [`PASSWORD`] as a URL spells it.
pub const ENCODED_PASSWORD: &str = "real%20p%40ss%2Fword%231";

/// Only the role `routed` may connect without TLS, as it would behind a proxy that ends TLS.
const ACCESS_RULES: &str = "\
local all admin trust
hostssl all md5_user all md5
hostssl all clear_user all password
hostnossl all routed all scram-sha-256
hostssl all all all scram-sha-256
";

/// A server with the database `shop`, which the role `app` owns.
pub struct Postgres<'e> {
    env: &'e TestEnv,
    directory: PathBuf,
    _process: Process,
}

impl<'e> Postgres<'e> {
    pub fn start(env: &'e TestEnv) -> Self {
        let directory = create_server_directory(env, "postgres");
        let create_command = |program| {
            let mut command = env.command("unshare");
            add_nobody_arguments(&mut command, &directory, find_program(program));
            command
        };
        create_command("initdb")
            .args(["--pgdata=data", "--username=admin", "--no-sync"])
            .args(["--encoding=UTF8", "--locale=C", "--wal-segsize=1"])
            .assert_success();
        fs::write(directory.join("data/pg_hba.conf"), ACCESS_RULES).unwrap();
        let mut process = create_command("postgres")
            .args(["-D", "data", "-p", &PORT.to_string(), "-k"])
            .arg(&directory)
            .args(["--listen-addresses=127.0.0.1", "--fsync=off", "--ssl=on"])
            .args(["--ssl-cert-file=../tls.pem", "--ssl-key-file=../tls.pem"])
            .args(["--shared-buffers=16MB", "--dynamic-shared-memory-type=mmap"])
            .args(["--io-method=sync"])
            .spawn_captured();
        process.wait_for_output("ready to accept connections");
        let server = Self {
            env,
            directory,
            _process: process,
        };
        let create_role = |name| format!("CREATE ROLE {name} LOGIN PASSWORD '{PASSWORD}'");
        let mut command = server.create_admin_command("postgres");
        for statement in [
            // A debug build takes long to derive a key.
            "SET scram_iterations = 64",
            &["app", "reader", "routed", "clear_user"]
                .map(create_role)
                .join(";"),
            "SET password_encryption = md5",
            &create_role("md5_user"),
            "CREATE DATABASE shop OWNER app",
        ] {
            command.args(["--command", statement]);
        }
        command.assert_success();
        server
    }

    /// Runs `sql` in `shop` as the superuser, from outside any sandbox, and returns its rows.
    #[track_caller]
    pub fn query(&self, sql: &str) -> String {
        let mut command = self.create_admin_command("shop");
        let output = command.args(["--command", sql]).assert_success();
        output.stdout.trim_end().to_owned()
    }

    fn create_admin_command(&self, database: &str) -> Command {
        let mut command = self.env.command(find_program("psql"));
        command.args(["-qAt", "-v", "ON_ERROR_STOP=1", "-U", "admin"]);
        command.args(["-p", &PORT.to_string(), "-d", database, "-h"]);
        command.arg(&self.directory);
        command
    }
}

/// Returns the path of one of PostgreSQL's programs, such as `psql`.
pub fn find_program(name: &str) -> PathBuf {
    programs::bin("postgresql", name)
}

/// Returns the real URL for `user` in `shop`.
pub fn format_url(user: &str) -> String {
    format!("postgresql://{user}:{ENCODED_PASSWORD}@{HOST}/shop")
}

/// Starts a PgBouncer for the role `app`, with TLS on both sides. `unshare` is a command that runs
/// that program, and `pool_mode` is `session` or `transaction`.
pub fn start_pgbouncer(env: &TestEnv, mut unshare: Command, pool_mode: &str) -> Process {
    let directory = create_server_directory(env, "pgbouncer");
    let ca_file = env.path("test-ca.pem");
    let config = format!(
        "[databases]\n\
         shop = host=127.0.0.1 port={PORT}\n\
         [pgbouncer]\n\
         listen_addr = 127.0.0.1\n\
         listen_port = {PGBOUNCER_PORT}\n\
         unix_socket_dir =\n\
         pool_mode = {pool_mode}\n\
         auth_type = scram-sha-256\n\
         auth_file = users.txt\n\
         client_tls_sslmode = require\n\
         client_tls_cert_file = tls.pem\n\
         client_tls_key_file = tls.pem\n\
         server_tls_sslmode = verify-ca\n\
         server_tls_ca_file = {}\n",
        ca_file.display()
    );
    fs::write(directory.join("pgbouncer.ini"), config).unwrap();
    let users = format!("\"app\" \"{PASSWORD}\"\n");
    fs::write(directory.join("users.txt"), users).unwrap();
    let root = programs::dir("pgbouncer");
    let libraries = format!("usr/lib/{}-linux-gnu", std::env::consts::ARCH);
    add_nobody_arguments(&mut unshare, &directory, root.join("usr/sbin/pgbouncer"));
    let mut process = (unshare.arg("pgbouncer.ini"))
        .env("LD_LIBRARY_PATH", root.join(libraries))
        .spawn_captured();
    process.wait_until("PgBouncer's port", |_| {
        TcpStream::connect(("127.0.0.1", PGBOUNCER_PORT)).is_ok()
    });
    process
}

/// Creates the directory `name`, with a certificate and its key in `tls.pem`.
fn create_server_directory(env: &TestEnv, name: &str) -> PathBuf {
    let directory = env.create_unprivileged_dir(name);
    let (certificate, key) = env.ca().issue(&[HOST]);
    let file = env.write(directory.join("tls.pem"), certificate + &key);
    chown(&file, Some(NOBODY), None).unwrap();
    fs::set_permissions(file, Permissions::from_mode(0o600)).unwrap();
    directory
}

/// Both servers refuse to run as root. A killed one leaves its shared memory behind, so each gets
/// an IPC namespace.
fn add_nobody_arguments(unshare: &mut Command, directory: &Path, program: impl AsRef<OsStr>) {
    unshare
        .args([format!("--setuid={NOBODY}"), format!("--setgid={NOBODY}")])
        .arg("--ipc")
        .arg(program)
        .current_dir(directory);
}
