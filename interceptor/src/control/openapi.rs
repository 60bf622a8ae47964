//! The OpenAPI description of the control API, with schemas generated from the types.

use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, SchemaGenerator};
use serde_json::{Value, json};

use crate::kit::ArchiveFormat;
use crate::registry::error::Failure;
use crate::registry::id::SandboxId;
use crate::registry::types::{
    Binding, DeletedTemplates, Detached, Health, NewSandbox, NewTemplate, Placement, PolicyUpdate,
    RedactedPolicy, Renewal, Sandboxes, Setup, State, Status, Template, Templates,
};

/// Returns the OpenAPI document.
pub fn document() -> Value {
    let settings = SchemaSettings::draft2020_12()
        .with(|settings| settings.definitions_path = "/components/schemas".into());
    let mut api = OpenApiBuilder(settings.into_generator());

    let id = json!({
        "name": "id", "in": "path", "required": true, "schema": api.0.subschema_for::<SandboxId>(),
    });
    let release = json!({
        "name": "release", "in": "query", "schema": { "type": "boolean", "default": false },
        "description": "Give the cgroup its ordinary network back, in place of blocking it.",
    });
    let subject = json!({
        "name": "subject", "in": "query", "required": true, "schema": { "type": "string" },
    });
    let mut detach =
        api.describe_call::<Detached>("detach", "End a sandbox's credentials and connections");
    detach["parameters"] = json!([release]);
    let mut detach_subject =
        api.describe_call::<Detached>("detachSubject", "Detach a user's sandboxes");
    detach_subject["parameters"] = json!([subject, release]);
    let mut metrics = api.describe_call::<String>("metrics", "Read the metrics");
    metrics["responses"]["200"]["content"] =
        json!({ "text/plain": { "schema": { "type": "string" } } });
    let mut list =
        api.describe_call::<Sandboxes>("list", "List the sandboxes that match every parameter");
    list["parameters"] = json!([
        { "name": "subject", "in": "query", "schema": { "type": "string" } },
        {
            "name": "label", "in": "query", "description": "KEY=VALUE. May be repeated.",
            "schema": { "type": "array", "items": { "type": "string", "pattern": "=" } },
        },
        { "name": "state", "in": "query", "schema": api.0.subschema_for::<State>() },
        { "name": "unbound", "in": "query", "schema": { "type": "boolean" } },
    ]);
    let mut kit = api.describe_call::<String>("kit", "Read a sandbox's kit as one file");
    kit["parameters"] = json!([{
        "name": "format", "in": "query",
        "schema": {
            "type": "string",
            "enum": ArchiveFormat::ALL.map(ArchiveFormat::as_str),
            "default": ArchiveFormat::default().as_str(),
        },
    }]);
    let binary = json!({ "schema": { "type": "string", "format": "binary" } });
    kit["responses"]["200"]["content"] =
        Value::from_iter(ArchiveFormat::ALL.map(|format| (format.media_type(), binary.clone())));
    let mut name = id.clone();
    name["name"] = json!("name");

    let paths = json!({
        "/v1/sandboxes": {
            "get": list,
            "delete": detach_subject,
        },
        "/v1/sandboxes/{id}": {
            "parameters": [id],
            "put": api.describe_put::<NewSandbox, Setup>("create", "Attach or prepare a sandbox"),
            "get": api.describe_call::<Status>("show", "Show one sandbox"),
            "delete": detach,
        },
        "/v1/sandboxes/{id}/placement": {
            "parameters": [id],
            "put": api.describe_put::<Placement, Status>("place", "Attach a prepared sandbox to its container"),
        },
        "/v1/sandboxes/{id}/policy": {
            "parameters": [id],
            "put": api.describe_put::<PolicyUpdate, Setup>("update", "Replace a sandbox's policy and credentials"),
            "get": api.describe_call::<RedactedPolicy>("showPolicy", "Read a sandbox's policy, without secrets"),
        },
        "/v1/sandboxes/{id}/subject": {
            "parameters": [id],
            "put": api.describe_put::<Binding, Setup>("bind", "Give an unbound sandbox its subject and credentials"),
        },
        "/v1/sandboxes/{id}/ttl": {
            "parameters": [id],
            "put": api.describe_put::<Renewal, Status>("renew", "Set a sandbox's time to live, counted from now"),
        },
        "/v1/sandboxes/{id}/kit": { "parameters": [id], "get": kit },
        "/v1/templates": { "get": api.describe_call::<Templates>("listTemplates", "List the templates") },
        "/v1/templates/{name}": {
            "parameters": [name],
            "put": api.describe_put::<NewTemplate, Template>("saveTemplate", "Store a sandbox's CA and placeholders"),
            "delete": api.describe_call::<DeletedTemplates>("deleteTemplate", "Delete a template"),
        },
        "/health": { "get": api.describe_call::<Health>("health", "Check the engine") },
        "/metrics": { "get": metrics },
        "/openapi.json": { "get": api.describe_call::<Value>("openapi", "Read this description") },
    });
    json!({
        "openapi": "3.1.0",
        "info": {
            "title": "interceptor control API",
            "version": "1",
            "description": "HTTP on control.sock in the state directory, for root alone. \
                            Every call is safe to repeat.",
        },
        "paths": paths,
        "components": { "schemas": api.0.take_definitions(true) },
    })
}

struct OpenApiBuilder(SchemaGenerator);

impl OpenApiBuilder {
    fn describe_call<Reply: JsonSchema>(&mut self, name: &str, summary: &str) -> Value {
        json!({
            "operationId": name,
            "summary": summary,
            "responses": {
                "200": { "description": "Success", "content": self.describe_content::<Reply>() },
                "default": { "description": "Failure", "content": self.describe_content::<Failure>() },
            },
        })
    }

    fn describe_put<Body: JsonSchema, Reply: JsonSchema>(
        &mut self,
        name: &str,
        summary: &str,
    ) -> Value {
        let mut call = self.describe_call::<Reply>(name, summary);
        call["requestBody"] =
            json!({ "required": true, "content": self.describe_content::<Body>() });
        call
    }

    fn describe_content<T: JsonSchema>(&mut self) -> Value {
        json!({ "application/json": { "schema": self.0.subschema_for::<T>() } })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn committed_file_is_current() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/openapi.json");
        let committed: Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
        assert!(
            committed == document(),
            "run `cargo run --bin interceptor -- generate openapi > docs/openapi.json`"
        );
    }
}
