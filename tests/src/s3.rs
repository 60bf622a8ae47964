//! A real S3-compatible server, SeaweedFS, which checks each request's signature.

use std::net::TcpStream;

use serde_json::{Value, json};

use crate::{CommandExt, Output, Process, TestEnv, programs};

const BUCKET: &str = "sfc-stage";
const DOMAIN: &str = "s3.example.com";
const KEY_ID: &str = "stage-key-id";
const KEY: &str = "stage-secret-key";

/// One bucket. A test environment can have one server, since its ports are fixed.
pub struct S3<'e> {
    env: &'e TestEnv,
    _process: Process,
}

impl<'e> S3<'e> {
    /// The bucket's host and its HTTPS port.
    pub const ROUTE: (&'static str, u16) = ("sfc-stage.s3.example.com", 8443);
    /// The same server's hosts under AWS's names, for the region `us-east-1`.
    pub const AWS_HOSTS: [&'static str; 4] = [
        "sfc-stage.s3.us-east-1.amazonaws.com",
        "sfc-stage.s3.amazonaws.com",
        "s3.us-east-1.amazonaws.com",
        "s3.amazonaws.com",
    ];
    pub const BUCKET: &'static str = BUCKET;
    /// The access key ID and the secret access key.
    pub const KEYS: (&'static str, &'static str) = (KEY_ID, KEY);

    pub fn start(env: &'e TestEnv) -> Self {
        let (certificate, key) = env
            .ca()
            .issue(&[&Self::AWS_HOSTS[..], &[Self::ROUTE.0]].concat());
        let identity = json!({"name": "stage", "actions": ["Admin", "Read", "Write", "List"],
                              "credentials": [{"accessKey": KEY_ID, "secretKey": KEY}]});
        env.write(
            "/run/s3/config.json",
            json!({"identities": [identity]}).to_string(),
        );
        env.write("/run/s3/tls.pem", certificate + &key);
        // SeaweedFS binds sockets at fixed paths in `/tmp`, so it gets a private `/tmp`.
        let mut process = env
            .command("unshare")
            .args([
                "--mount",
                "sh",
                "-c",
                r#"mount -t tmpfs tmpfs /tmp && exec "$0" "$@""#,
            ])
            .arg(programs::bin("seaweedfs", "weed"))
            .args([
                "mini",
                "-ip=127.0.0.1",
                "-master.telemetry=false",
                "-admin.ui=false",
                "-webdav=false",
            ])
            .args([
                "-s3.config=config.json",
                "-s3.cert.file=tls.pem",
                "-s3.key.file=tls.pem",
            ])
            .arg(format!("-s3.port.https={}", Self::ROUTE.1))
            .arg(format!(
                "-s3.domainName={DOMAIN},s3.us-east-1.amazonaws.com,s3.amazonaws.com"
            ))
            .current_dir("/run/s3")
            .spawn_captured();
        process.wait_until("the bucket is ready", |_| {
            TcpStream::connect(("127.0.0.1", Self::ROUTE.1)).is_ok() && {
                send_signed_request(env, "", &["-X", "PUT"]);
                // The server responds several seconds before it can store a large object.
                let object = env.write("s3-probe", [0; 1 << 20]);
                send_signed_request(env, "ready", &["-T", object.to_str().unwrap()])
                    .status
                    .success()
            }
        });
        Self {
            env,
            _process: process,
        }
    }

    /// Returns the `stageInfo` that directs a driver to `prefix`, which ends with a slash.
    pub fn stage_info(prefix: &str) -> Value {
        json!({
            "locationType": "S3",
            "location": format!("{BUCKET}/{prefix}"),
            "region": "us-east-1",
            "endPoint": DOMAIN,
            "isClientSideEncrypted": true,
            "creds": {"AWS_KEY_ID": KEY_ID, "AWS_SECRET_KEY": KEY, "AWS_TOKEN": ""},
        })
    }

    /// Returns the number of objects whose keys start with `prefix`.
    pub fn count_objects(&self, prefix: &str) -> usize {
        let listing = send_signed_request(
            self.env,
            &format!("?prefix={}", prefix.replace('/', "%2F")),
            &[],
        );
        assert!(listing.status.success(), "{listing:?}");
        listing.stdout.matches("<Key>").count()
    }
}

/// Sends a signed request to the server's plain HTTP port, from outside any sandbox.
fn send_signed_request(env: &TestEnv, target: &str, options: &[&str]) -> Output {
    env.command("curl")
        .args([
            "-sS",
            "--fail-with-body",
            "--aws-sigv4",
            "aws:amz:us-east-1:s3",
        ])
        .args(["-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD"])
        .args(["--user", &format!("{KEY_ID}:{KEY}")])
        .arg(format!("http://127.0.0.1:8333/{BUCKET}/{target}"))
        .args(options)
        .run_to_exit()
}
