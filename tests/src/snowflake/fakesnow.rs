//! fakesnow, an emulator that runs real SQL and checks no token.

use std::net::TcpStream;

use super::HOST;
use crate::{CommandExt, Process, TestEnv, programs};

/// The account's host, and the emulator's loopback port.
pub const FAKESNOW_ROUTE: (&str, u16) = (HOST, 8443);

/// Starts the emulator at [`FAKESNOW_ROUTE`], and waits until it listens.
pub fn start_fakesnow(env: &TestEnv) -> Process {
    let (certificate, key) = env.ca().issue(&[HOST]);
    let mut fakesnow = env
        .command(programs::bin("fakesnow", "uvicorn"))
        .args(["fakesnow.server:app", "--port", "8443", "--ssl-certfile"])
        .arg(env.write("fakesnow.pem", certificate + &key))
        .spawn_captured();
    fakesnow.wait_until("fakesnow to listen", |_| {
        TcpStream::connect("127.0.0.1:8443").is_ok()
    });
    fakesnow
}
