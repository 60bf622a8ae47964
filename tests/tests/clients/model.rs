//! Fixed model responses, as server-sent events.

use std::sync::Arc;

use serde_json::{Value, json};
use tokio::sync::Semaphore;

use super::*;

/// Streams `events`. If `gate` is `(word, semaphore)`, acquires a permit after each event that
/// contains `word`.
pub fn stream_events(
    events: Vec<String>,
    gate: Option<(&'static str, Arc<Semaphore>)>,
) -> Response<Body> {
    let (mut sender, body) = channel();
    tokio::spawn(async move {
        for event in events {
            let gate = gate.as_ref().filter(|(word, _)| event.contains(word));
            sender.send_data(event.into()).await.unwrap();
            if let Some((_, gate)) = gate {
                gate.acquire().await.unwrap().forget();
            }
        }
    });
    let response = Response::builder().header("content-type", "text/event-stream");
    response.body(body).unwrap()
}

pub fn build_openai_text(words: &[&str]) -> Vec<String> {
    let chunk = |word| json!({ "choices": [{ "index": 0, "delta": { "content": word } }] });
    let events = words
        .iter()
        .map(|word| format!("data: {}\n\n", chunk(word)));
    events.chain(["data: [DONE]\n\n".to_owned()]).collect()
}

pub fn build_anthropic_text(words: &[&str]) -> Vec<String> {
    let deltas = words
        .iter()
        .map(|word| json!({ "type": "text_delta", "text": word }));
    build_anthropic_message(
        json!({ "type": "text", "text": "" }),
        deltas.collect(),
        "end_turn",
    )
}

pub fn build_anthropic_tool_call(name: &str, input: &Value) -> Vec<String> {
    let block = json!({ "type": "tool_use", "id": "toolu_1", "name": name, "input": {} });
    let delta = json!({ "type": "input_json_delta", "partial_json": input.to_string() });
    build_anthropic_message(block, vec![delta], "tool_use")
}

fn build_anthropic_message(block: Value, deltas: Vec<Value>, stop_reason: &str) -> Vec<String> {
    let usage = json!({ "input_tokens": 1, "output_tokens": 1 });
    let message = json!({
        "id": format!("msg_{stop_reason}"), "type": "message", "role": "assistant",
        "model": "canned", "content": [], "usage": usage,
    });
    let start = [
        json!({ "type": "message_start", "message": message }),
        json!({ "type": "content_block_start", "index": 0, "content_block": block }),
    ];
    let deltas = deltas.into_iter();
    let deltas =
        deltas.map(|delta| json!({ "type": "content_block_delta", "index": 0, "delta": delta }));
    let end = [
        json!({ "type": "content_block_stop", "index": 0 }),
        json!({ "type": "message_delta", "delta": { "stop_reason": stop_reason }, "usage": usage }),
        json!({ "type": "message_stop" }),
    ];
    let events = start.into_iter().chain(deltas).chain(end);
    events
        .map(|event| {
            format!(
                "event: {}\ndata: {event}\n\n",
                event["type"].as_str().unwrap()
            )
        })
        .collect()
}
