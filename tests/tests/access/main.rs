//! A sandbox's access ends when the manual says, also under faults and across a restart.

mod broker;
mod lifecycle;
mod logouts;
mod restarts;
mod updates;

use std::fs;

use interceptor_tests::*;
use serde_json::Value;

/// Kills `engine`, applies `edit` to the stored record of `sandbox`, and restarts it.
fn restart_with_edited_record(
    engine: &mut Engine,
    sandbox: &Sandbox,
    edit: impl FnOnce(&mut Value),
) {
    engine.kill();
    let path = (engine.state_dir()).join(format!("sandboxes/{}.json", sandbox.id()));
    let mut record: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    edit(&mut record["content"]["live"]);
    fs::write(path, record.to_string()).unwrap();
    engine.restart();
}

/// Returns the number of sessions whose logout `list` shows as pending.
fn count_pending_logouts(engine: &Engine) -> u64 {
    let reply = engine.call_api("GET", "/v1/sandboxes", None).json();
    let items = reply["pending_logouts"].as_array().into_iter().flatten();
    items
        .map(|item| item["session_count"].as_u64().unwrap())
        .sum()
}
