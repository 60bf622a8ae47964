//! A developer's workflow on their own machine: `init`, then `run` through the real sudo.

mod agents;
mod init;
#[expect(dead_code, reason = "the clients tests use the rest")]
#[path = "../clients/model.rs"]
mod model;
mod ports;
mod state;
mod terminal;
mod tools;
mod workstation;

use http::Response;
use interceptor_tests::*;
use workstation::Workstation;

const TOKEN: &str = "real-token-7c20e94b1d";

#[track_caller]
fn assert_contains(text: &str, expected: &str) {
    assert!(text.contains(expected), "no {expected:?} in:\n{text}");
}
