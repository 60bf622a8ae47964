//! Vendors' SDKs and Node's fetch. Each makes a call, then misuses its placeholder.

use std::sync::Arc;

use serde_json::json;
use tokio::sync::Semaphore;

use super::model::{build_anthropic_text, build_openai_text, stream_events};
use super::*;

/// Asserts that the Python program `source` streams a response, and doesn't retry a refusal. The
/// server sends the second word only after the client has printed the first.
fn assert_sdk_streams(preset: &str, events: fn(&[&str]) -> Vec<String>, source: &str) {
    let env = TestEnv::new();
    let engine = Engine::start(&env);
    let gate = Arc::new(Semaphore::new(0));
    let pause = ("<first>", gate.clone());
    let handler = move |_| stream_events(events(&["<first>", "<second>"]), Some(pause.clone()));
    let server =
        MockServer::tls(&env, &[&format!("api.{preset}.com")]).respond_with(require_token(handler));
    let policy = format!("[service.{preset}]\ntoken.file = 'token'");
    let sandbox = attach_sandbox(&env, &engine, &policy, &server);

    let mut client = build_python_command(&sandbox, source).spawn_captured();
    client.wait_for_output("<first>");
    gate.add_permits(1);
    let output = client.wait();
    assert!(
        output.stdout.starts_with("<first>\n<second>\n"),
        "{output:?}"
    );
    assert!(output.stdout.contains("inert_placeholders"), "{output:?}");
    let misuses = engine
        .audit()
        .wait_for_count(1, |event| event["reason"] == "placeholder_misuse");
    assert_eq!(misuses.len(), 1, "the SDK retried a refusal");
    assert_eq!(server.requests().len(), 1);
}

#[test]
fn openai_sdk_streams_response() {
    let source = r#"
import openai
client = openai.OpenAI()
def send_prompt(text):
    messages = [{"role": "user", "content": text}]
    for chunk in client.chat.completions.create(model="canned", messages=messages, stream=True):
        print(chunk.choices[0].delta.content, flush=True)
send_prompt("hello")
try:
    send_prompt(client.api_key)
except openai.APIStatusError as error:
    print(error.body["message"])
"#;
    assert_sdk_streams("openai", build_openai_text, source);
}

#[test]
fn anthropic_sdk_streams_response() {
    let source = r#"
import anthropic
client = anthropic.Anthropic()
def send_prompt(text):
    messages = [{"role": "user", "content": text}]
    with client.messages.stream(model="canned", max_tokens=9, messages=messages) as stream:
        for word in stream.text_stream:
            print(word, flush=True)
send_prompt("hello")
try:
    send_prompt(client.api_key)
except anthropic.APIStatusError as error:
    print(error.body["error"]["message"])
"#;
    assert_sdk_streams("anthropic", build_anthropic_text, source);
}

#[test]
fn stripe_sdks_and_node_fetch_create_customer() {
    let env = TestEnv::new();
    let engine = Engine::start(&env);
    let customer = |_| json(200, &json!({ "id": "cus_1", "object": "customer" }));
    let server = MockServer::tls(&env, &["api.stripe.com"]).respond_with(require_token(customer));
    let sandbox = attach_sandbox(
        &env,
        &engine,
        "[service.stripe]\ntoken.file = 'token'",
        &server,
    );

    let node = |source: &str| {
        let mut command = sandbox.command("node");
        command
            .env("NODE_PATH", programs::node_modules("stripe-node"))
            .args(["-e", source]);
        command
    };
    let with_node_sdk = node(
        r#"const key = process.env.STRIPE_API_KEY;
           const { customers } = require("stripe")(key);
           customers.create({ name: "Ada" })
             .then(({ id }) => console.log(id))
             .then(() => customers.create({ name: key }))
             .catch(({ message }) => console.log(message));"#,
    );
    let with_fetch = node(
        r#"const key = process.env.STRIPE_API_KEY;
           const create = (name) => fetch("https://api.stripe.com/v1/customers", {
             method: "POST",
             headers: { authorization: `Bearer ${key}` },
             body: new URLSearchParams({ name }),
           }).then((response) => response.json());
           create("Ada")
             .then(({ id }) => console.log(id))
             .then(() => create(key))
             .then(({ error }) => console.log(error.message));"#,
    );
    // This SDK bundles its root certificates and reads no CA variable, so it needs
    // `ca_bundle_path`.
    let with_python_sdk = build_python_command(
        &sandbox,
        r#"
import os, stripe
stripe.ca_bundle_path = os.environ["SSL_CERT_FILE"]
key = os.environ["STRIPE_API_KEY"]
customers = stripe.StripeClient(key).v1.customers
print(customers.create({"name": "Ada"}).id)
try:
    customers.create({"name": key})
except stripe.StripeError as error:
    print(error.user_message)
"#,
    );
    for mut client in [with_node_sdk, with_fetch, with_python_sdk] {
        let output = client.assert_success();
        assert!(output.stdout.starts_with("cus_1\n"), "{output:?}");
        assert!(
            output.stdout.contains("placeholder was found"),
            "{output:?}"
        );
    }
    let bodies: Vec<_> = server
        .requests()
        .iter()
        .map(RecordedRequest::text)
        .collect();
    assert_eq!(bodies, ["name=Ada"; 3]);
}
