//! Snowflake requests: the token is injected only into the authentication field.

mod destinations;
mod injection;
mod refusals;

use interceptor_tests::snowflake::*;
use interceptor_tests::*;
use serde_json::json;

const LOGIN: &str = "/session/v1/login-request";
const QUERY: &str = "/queries/v1/query-request";
const STATEMENTS: &str = "/api/v2/statements";
const JSON: (&str, &str) = ("content-type", "application/json");
