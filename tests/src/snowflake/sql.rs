//! The statements that the mock implements. Any other statement succeeds with no effect.
//!
//! | Statement | Result |
//! |---|---|
//! | `SELECT 'text'`, `SELECT 1`, `SELECT ?` | the selected or bound value, as text |
//! | `SELECT CURRENT_USER()`, `SELECT CURRENT_ROLE()` | the caller's user or role |
//! | `SELECT CURRENT_VERSION()`, `SELECT CURRENT_DATABASE(), CURRENT_SCHEMA()` | constants |
//! | `SELECT * FROM CHUNKS(i, c, r)` | `i` rows inline, then `c` chunks of `r` rows in storage |
//! | `SELECT SYSTEM$WAIT(…)` | runs until it is cancelled |
//! | `SELECT * FROM TABLE(RESULT_SCAN('id'))` | that query's result |
//! | `SHOW …` | no rows, with the columns that dbt reads |
//! | `PUT file @stage`, `GET @stage/name directory` | instructions for the driver's transfer |
//! | `CALL EXPIRE_SESSION_TOKEN()` | the session needs renewal from then on |

use http::Response;
use serde_json::{Value, json};

use super::STORAGE_HOST;
use super::auth::{Caller, Failure};
use super::routes::build_response;
use crate::{Body, RecordedRequest, text};

/// The size of each row of `CHUNKS` as JSON, with its comma.
pub const ROW_BYTES: usize = 1024;

/// A request for a chunk needs this header, with this value.
pub const CHUNK_KEY_HEADER: &str = "x-amz-server-side-encryption-customer-key";
pub const CHUNK_KEY: &str = "cmVzdWx0LWtleQ==";

/// Returns the id of the account's query `number`, counting from 1.
pub fn query_id(number: usize) -> String {
    format!("01b00000-0000-0000-0000-{number:012}")
}

pub(super) struct Query {
    pub(super) id: String,
    /// The `requestId` that the driver assigned to the query.
    pub(super) request_id: Option<String>,
    /// A response's `data`, or `None` while it runs.
    pub(super) outcome: Option<Result<Value, Failure>>,
}

impl Query {
    pub(super) fn cancel(&mut self) {
        self.outcome
            .get_or_insert(Err(("000604", "SQL execution canceled")));
    }
}

#[derive(Default)]
pub(super) struct Warehouse {
    queries: Vec<Query>,
    pub(super) stage_info: Value,
}

impl Warehouse {
    pub(super) fn submit(&mut self, caller: &Caller, sql: &str, bindings: &Value) -> &mut Query {
        let id = query_id(self.queries.len() + 1);
        let outcome = self.execute(&id, caller, sql.trim().trim_end_matches(';'), bindings);
        self.queries.push_mut(Query {
            id,
            request_id: None,
            outcome,
        })
    }

    pub(super) fn find_query(&mut self, id: &str) -> Result<&mut Query, Failure> {
        let mut queries = self.queries.iter_mut();
        let found = queries.find(|query| query.id == id || query.request_id.as_deref() == Some(id));
        found.ok_or(("000709", "Statement not found."))
    }

    fn execute(
        &mut self,
        id: &str,
        caller: &Caller,
        sql: &str,
        bindings: &Value,
    ) -> Option<Result<Value, Failure>> {
        let (verb, operands) = sql.split_once(' ').unwrap_or((sql, ""));
        let quoted = operands.split('\'').nth(1).unwrap_or_default();
        let data = match (
            verb.to_uppercase().as_str(),
            operands.to_uppercase().as_str(),
        ) {
            ("SELECT", "CURRENT_USER()") => format_row(&[&caller.user]),
            ("SELECT", "CURRENT_ROLE()") => format_row(&[&caller.role]),
            ("SELECT", "CURRENT_VERSION()") => format_row(&["9.0.0"]),
            ("SELECT", "CURRENT_DATABASE(), CURRENT_SCHEMA()") => format_row(&["DB", "PUBLIC"]),
            ("SELECT", "?") => format_row(&[bindings["1"]["value"].as_str().unwrap_or_default()]),
            ("SELECT", expression) if expression.starts_with('\'') => format_row(&[quoted]),
            ("SELECT", expression) if expression.starts_with("SYSTEM$WAIT(") => return None,
            ("SELECT", expression) if expression.contains("RESULT_SCAN(") => {
                return self
                    .find_query(quoted)
                    .map_or_else(|error| Some(Err(error)), |query| query.outcome.clone());
            }
            ("SELECT", expression) if expression.starts_with("* FROM CHUNKS(") => {
                let mut numbers = expression
                    .split(['(', ',', ')'])
                    .flat_map(|n| n.trim().parse());
                format_chunked_result(id, std::array::from_fn(|_| numbers.next().unwrap()))
            }
            ("SELECT", _) => format_row(&[operands]),
            ("PUT" | "GET", _) => self.describe_transfer(caller, verb, operands),
            ("SHOW", _) => format_empty_listing(),
            ("COPY", _) => format_row(&["file", "LOADED", "1", "1"]),
            _ => format_row(&["Statement executed successfully."]),
        };
        Some(Ok(data))
    }

    fn describe_transfer(&self, caller: &Caller, verb: &str, operands: &str) -> Value {
        let operand = |prefix| {
            let mut words = operands
                .split_whitespace()
                .map(|word| word.trim_matches('\''));
            words
                .find_map(|word| word.strip_prefix(prefix))
                .unwrap_or_default()
        };
        let (command, source) = match verb.eq_ignore_ascii_case("PUT") {
            true => ("UPLOAD", operand("file://")),
            false => ("DOWNLOAD", operand("@").rsplit('/').next().unwrap()),
        };
        let key_id = match caller.capabilities["SMK_ID_AS_STRING"] == true {
            true => json!("1"),
            false => json!(1),
        };
        // Drivers encrypt the files that they upload to an internal stage.
        let key = json!({"queryStageMasterKey": "c3RhZ2UtbWFzdGVyLWtleQ==", "queryId": "1", "smkId": key_id});
        json!({
            "command": command,
            "src_locations": [source],
            "localLocation": operand("file://"),
            "stageInfo": self.stage_info,
            "encryptionMaterial": if command == "UPLOAD" { key } else { json!([key]) },
            "autoCompress": false,
            "sourceCompression": "auto_detect",
            "overwrite": true,
            "parallel": 1,
            "threshold": 200 << 20,
        })
    }
}

fn format_row(values: &[&str]) -> Value {
    let column = |number| {
        json!({"name": format!("C{number}"), "type": "text", "nullable": true, "length": 16_777_216,
               "byteLength": 16_777_216, "precision": null, "scale": null,
               "database": "", "schema": "", "table": ""})
    };
    json!({
        "parameters": [],
        "rowtype": (1..=values.len()).map(column).collect::<Vec<_>>(),
        "rowset": [values],
        "total": 1,
        "returned": 1,
        "statementTypeId": 0x1000,
        "arrayBindSupported": true,
        "queryResultFormat": "json",
    })
}

fn format_empty_listing() -> Value {
    let names = [
        "database_name",
        "schema_name",
        "name",
        "kind",
        "is_dynamic",
        "is_iceberg",
        "catalog_name",
        "is_builtin",
    ];
    let mut data = format_row(&names);
    for (index, name) in names.into_iter().enumerate() {
        data["rowtype"][index]["name"] = json!(name);
    }
    (data["rowset"], data["total"], data["returned"]) = (json!([]), json!(0), json!(0));
    data
}

fn format_chunked_result(id: &str, [inline_row_count, chunk_count, rows]: [usize; 3]) -> Value {
    let chunk = |number| {
        let signature = "X-Amz-Expires=21600&X-Amz-Signature=c2ln%2Bc2ln%3D";
        json!({
            "url": format!("https://{STORAGE_HOST}/results/{id}/{number}?rows={rows}&{signature}"),
            "rowCount": rows,
            "uncompressedSize": rows * ROW_BYTES,
            "compressedSize": rows * ROW_BYTES,
        })
    };
    let mut data = format_row(&[""]);
    data["rowset"] = json!(vec![[padding_value()]; inline_row_count]);
    data["total"] = json!(inline_row_count + chunk_count * rows);
    data["returned"] = data["total"].clone();
    data["chunkHeaders"] = json!({CHUNK_KEY_HEADER: CHUNK_KEY});
    data["chunks"] = (0..chunk_count).map(chunk).collect();
    data
}

fn padding_value() -> String {
    "x".repeat(ROW_BYTES - r#"[""],"#.len())
}

/// Handles a request to the storage host. It serves any path, so a refusal must come from the
/// engine.
pub(super) fn serve_chunk(request: &RecordedRequest) -> Response<Body> {
    let Some(rows) = request.query("rows") else {
        return text(200, "another object");
    };
    if request.header(CHUNK_KEY_HEADER) != Some(CHUNK_KEY) {
        return text(403, "the result's key is missing");
    }
    let row = format!("[\"{}\"],", padding_value());
    let mut body = row.repeat(rows.parse().unwrap());
    body.pop();
    build_response(request, body.into_bytes())
}
