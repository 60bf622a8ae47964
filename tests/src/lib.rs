//! End-to-end test support: a private network, mock services and real clients.
//!
//! Tests drive the `interceptor` binary only through its command line and control socket. They are
//! plain `#[test]` functions that require root. Helpers panic with the cause of a failure.
//!
//! ```no_run
//! use interceptor_tests::*;
//!
//! let env = TestEnv::new();
//! let api = MockServer::tls(&env, &["api.example.com"]).respond_with(|_| text(200, "hello"));
//! env.write("token", "real-token");
//! let policy = env.write_policy(
//!     r#"[service.api]
//!        hosts = ["api.example.com"]
//!        inject = "bearer"
//!        env = "API_KEY"
//!        token = { file = "token" }"#,
//!     &[&api],
//! );
//! let engine = Engine::start(&env);
//! let mut sandbox = Sandbox::new(&env);
//! engine.attach(&mut sandbox, &policy, &[]);
//!
//! let bearer = format!("Authorization: Bearer {}", sandbox.env("API_KEY"));
//! assert_eq!(sandbox.curl(&["-H", &bearer, "https://api.example.com/"]).text(), "hello");
//! assert_eq!(api.requests()[0].header("authorization"), Some("Bearer real-token"));
//! engine.audit().wait_for(|event| event["decision"] == "injected");
//! ```
//!
//! | To | Use |
//! |---|---|
//! | get namespaces with no route out, files, policies and a CA | [`TestEnv`] |
//! | run a server that records its requests | [`MockServer`] |
//! | run a server that resets, closes or stalls its connections | [`faults`] |
//! | flood the engine from a sandbox | [`floods`] |
//! | run a mock Snowflake, or a real driver | [`snowflake`] |
//! | run a real PostgreSQL or PgBouncer | [`postgres`] |
//! | run `interceptor serve`, its commands and its API | [`Engine`], [`AuditLog`] |
//! | run `interceptor run` or any other subcommand | [`TestEnv::run_command`], [`TestEnv::interceptor`] |
//! | run a program, or open a socket, in a sandbox | [`Sandbox`], [`Client`] |
//! | run containerd, dockerd or kubelet, isolated from the host | [`Node`], [`Cluster`] |
//! | boot a guest under qemu | [`VirtualMachine`] |
//! | wait for a command, or leave it running | [`CommandExt`], [`Process`] |
//! | wait for any other condition | [`wait_until`], [`wait_for`] |
//! | find a program from `tests/programs.txt` | [`programs`] |

pub mod api;
mod audit;
mod ca;
mod cgroup;
mod client;
mod engine;
pub mod faults;
pub mod floods;
mod mock_server;
mod node;
pub mod postgres;
mod process;
pub mod programs;
pub mod raw_io;
mod rsa_key;
mod s3;
mod sandbox;
pub mod snowflake;
pub mod sockets;
mod test_env;
mod vm;
mod wait;

pub use audit::{AuditLog, sum_event_counts};
pub use ca::{Ca, tls_client};
pub use cgroup::Cgroup;
pub use client::{BufferedResponse, Client, wait_for_revocation};
pub use engine::Engine;
pub use mock_server::{
    Body, BodySender, MockServer, MockServerBuilder, RecordedRequest, Stream, channel, full, json,
    text,
};
pub use node::{Cluster, Node};
pub use process::{CommandExt, Output, Process, is_process_running};
pub use rsa_key::{RsaKey, are_claims_current};
pub use s3::S3;
pub use sandbox::{REFUSED_ADDRESS, Sandbox, TlsStream};
pub use test_env::{NOBODY, TestEnv};
pub use vm::VirtualMachine;
pub use wait::{TEST_TIMEOUT, wait_for, wait_until};
