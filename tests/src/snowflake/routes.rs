//! The endpoints of the mock's account host.

use std::io::{Read, Write};

use flate2::Compression;
use flate2::read::MultiGzDecoder;
use flate2::write::GzEncoder;
use http::Response;
use serde_json::{Value, json};

use super::State;
use super::auth::Failure;
use super::sql::Query;
use crate::{Body, RecordedRequest, full};

const IN_PROGRESS: &str = "333333";
const IN_PROGRESS_ASYNC: &str = "333334";

pub(super) fn handle_request(state: &mut State, request: &RecordedRequest) -> Response<Body> {
    let request = &decompress_request(request);
    let body = &serde_json::from_slice(&request.body).unwrap_or_default();
    let path: Vec<_> = request
        .path()
        .split('/')
        .filter(|part| !part.is_empty())
        .collect();
    let (status, response_json) = match path[..] {
        ["api", "v2", "statements", ref rest @ ..] => handle_sql_api(state, request, rest, body),
        ["api", "v2", ..] => handle_rest_api(state, request),
        ["session"] if state.is_logout_unavailable => (503, json!({})),
        ["oauth", "token-request"] => match state.auth.refresh(request) {
            Ok(tokens) => (200, tokens),
            Err(error) => (400, json!({"error": error})),
        },
        _ => match handle_driver_api(state, request, &path, body) {
            Ok(Some(response_json)) => (200, response_json),
            Ok(None) => (404, format_failure(("390404", "No such endpoint."))),
            Err(error) => (200, format_failure(error)),
        },
    };
    let mut response = build_response(request, response_json.to_string().into_bytes());
    *response.status_mut() = status.try_into().unwrap();
    let media_type = "application/json".parse().unwrap();
    response.headers_mut().insert("content-type", media_type);
    response
}

fn handle_driver_api(
    state: &mut State,
    request: &RecordedRequest,
    path: &[&str],
    body: &Value,
) -> Result<Option<Value>, Failure> {
    let State {
        auth, warehouse, ..
    } = state;
    let data = match (request.method.as_str(), path) {
        ("POST", ["session", "v1", "login-request"]) => auth.log_in(request, body)?,
        ("POST", ["session", "token-request"]) => auth.renew(request, body)?,
        ("POST", ["session"]) if request.query("delete").is_some() => auth.log_out(request)?,
        ("POST", ["session", "heartbeat"] | ["telemetry", "send"]) => {
            auth.find_valid_session(request)?;
            Value::Null
        }
        ("POST", ["queries", "v1", "query-request"]) => {
            let session = auth.find_valid_session(request)?;
            let sql = body["sqlText"].as_str().unwrap_or_default();
            session.needs_renewal = sql.starts_with("CALL EXPIRE_SESSION_TOKEN()");
            let query = warehouse.submit(&session.caller, sql, &body["bindings"]);
            query.request_id = request.query("requestId");
            return Ok(Some(match body["asyncExec"] == true {
                true => format_in_progress(query, IN_PROGRESS_ASYNC),
                false => format_result(query),
            }));
        }
        ("GET", ["queries", id, "result"]) => {
            auth.find_valid_session(request)?;
            return Ok(Some(format_result(warehouse.find_query(id)?)));
        }
        ("POST", ["queries", id, "abort-request"]) => {
            auth.find_valid_session(request)?;
            warehouse
                .find_query(body["requestId"].as_str().unwrap_or(id))?
                .cancel();
            Value::Null
        }
        ("GET", ["monitoring", "queries", id]) => {
            auth.find_valid_session(request)?;
            let query = warehouse.find_query(id)?;
            let status = match query.outcome {
                None => "RUNNING",
                Some(Ok(_)) => "SUCCESS",
                Some(Err(_)) => "FAILED_WITH_ERROR",
            };
            json!({"queries": [{"id": id, "status": status}]})
        }
        _ => return Ok(None),
    };
    Ok(Some(format_success(data)))
}

/// Responds to any route with the user and role of the bearer token.
fn handle_rest_api(state: &State, request: &RecordedRequest) -> (u16, Value) {
    let authorization = request.header("authorization");
    match state.auth.authenticate(
        authorization.and_then(|value| value.strip_prefix("Bearer ")),
        request.header("x-snowflake-authorization-token-type"),
        request.header("x-snowflake-role"),
    ) {
        Ok(caller) => (200, json!({"user": caller.user, "role": caller.role})),
        Err((code, message)) => (401, json!({"code": code, "message": message})),
    }
}

fn handle_sql_api(
    state: &mut State,
    request: &RecordedRequest,
    path: &[&str],
    body: &Value,
) -> (u16, Value) {
    let error =
        |status, (code, message): Failure| (status, json!({"code": code, "message": message}));
    let caller = state.auth.authenticate(
        request
            .header("authorization")
            .and_then(|value| value.strip_prefix("Bearer ")),
        request.header("x-snowflake-authorization-token-type"),
        body["role"].as_str(),
    );
    let query = match (caller, request.method.as_str(), path) {
        (Err(failure), ..) => return error(401, failure),
        (Ok(caller), "POST", []) => {
            let sql = body["statement"].as_str().unwrap_or_default();
            Ok(state.warehouse.submit(&caller, sql, &body["bindings"]))
        }
        (_, "GET", [handle]) => state.warehouse.find_query(handle),
        (_, "POST", [handle, "cancel"]) => match state.warehouse.find_query(handle) {
            Ok(query) => {
                query.cancel();
                return (200, json!({"code": "000604", "statementHandle": handle}));
            }
            Err(failure) => Err(failure),
        },
        _ => return error(404, ("390404", "No such endpoint.")),
    };
    match query.map(|query| (&query.id, &query.outcome)) {
        Ok((id, None)) => (
            202,
            json!({"code": IN_PROGRESS_ASYNC, "statementHandle": id}),
        ),
        Ok((id, Some(Ok(data)))) => (
            200,
            json!({
                "code": "090001",
                "statementHandle": id,
                "resultSetMetaData": {"numRows": data["total"], "rowType": data["rowtype"]},
                "data": data["rowset"],
            }),
        ),
        Ok((_, &Some(Err(failure)))) | Err(failure) => error(422, failure),
    }
}

fn format_result(query: &Query) -> Value {
    match &query.outcome {
        None => format_in_progress(query, IN_PROGRESS),
        Some(Ok(data)) => {
            let mut data = data.clone();
            data["queryId"] = json!(query.id);
            format_success(data)
        }
        Some(Err(error)) => {
            let mut response_json = format_failure(*error);
            response_json["data"] = json!({"queryId": query.id, "sqlState": "57014"});
            response_json
        }
    }
}

fn format_in_progress(query: &Query, code: &str) -> Value {
    let id = &query.id;
    let mut response_json =
        format_success(json!({"queryId": id, "getResultUrl": format!("/queries/{id}/result")}));
    response_json["code"] = json!(code);
    response_json
}

fn format_success(data: Value) -> Value {
    json!({"data": data, "code": null, "message": null, "success": true})
}

fn format_failure((code, message): Failure) -> Value {
    json!({"data": {}, "code": code, "message": message, "success": false})
}

pub(super) fn decompress_request(request: &RecordedRequest) -> RecordedRequest {
    let mut request = request.clone();
    if request.header("content-encoding") == Some("gzip") && !request.body.is_empty() {
        let mut uncompressed = Vec::new();
        MultiGzDecoder::new(&request.body[..])
            .read_to_end(&mut uncompressed)
            .unwrap();
        request.body = uncompressed.into();
    }
    request
}

pub(super) fn build_response(request: &RecordedRequest, body: Vec<u8>) -> Response<Body> {
    let response = Response::builder();
    let accept_encoding = request.header("accept-encoding").unwrap_or_default();
    match accept_encoding.contains("gzip") {
        true => response
            .header("content-encoding", "gzip")
            .body(full(gzip(&body))),
        false => response.body(full(body)),
    }
    .unwrap()
}

pub fn gzip(uncompressed: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(uncompressed).unwrap();
    encoder.finish().unwrap()
}
