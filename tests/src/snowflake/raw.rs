//! A minimal Snowflake client, for requests that no real driver would send.

use serde_json::{Value, json};

use super::{ACCOUNT, HOST};
use crate::{BufferedResponse, Client, Sandbox};

pub fn login_body(token: &str) -> Value {
    json!({"data": {"ACCOUNT_NAME": ACCOUNT, "AUTHENTICATOR": "OAUTH", "TOKEN": token}})
}

/// One connection from a sandbox to [`HOST`], and the session of its last login.
pub struct RawDriver {
    pub client: Client,
    pub placeholder: String,
    /// The `data` of the login's response.
    pub session: Value,
}

impl RawDriver {
    pub fn connect(sandbox: &Sandbox) -> Self {
        Self {
            client: sandbox.http1(HOST),
            placeholder: sandbox.env("SNOWFLAKE_TOKEN").to_owned(),
            session: Value::Null,
        }
    }

    #[track_caller]
    pub fn logged_in(sandbox: &Sandbox) -> Self {
        let mut driver = Self::connect(sandbox);
        let response = driver.log_in("", &login_body(&driver.placeholder)).json();
        assert_eq!(response["success"], true, "{response}");
        driver.session = response["data"].clone();
        driver
    }

    /// Sends a login request. `query` is the URL's query string, including the `?`.
    pub fn log_in(&mut self, query: &str, body: &Value) -> BufferedResponse {
        let path = format!("/session/v1/login-request{query}");
        self.post(&path, r#"Snowflake Token="None""#, body)
    }

    pub fn query(&mut self, sql: &str) -> BufferedResponse {
        self.post_with(
            "token",
            "/queries/v1/query-request",
            &json!({"sqlText": sql}),
        )
    }

    /// Returns the first value that `sql` selects.
    #[track_caller]
    pub fn select(&mut self, sql: &str) -> String {
        let response = self.query(sql).json();
        let value = response["data"]["rowset"][0][0].as_str();
        value.unwrap_or_else(|| panic!("{response}")).to_owned()
    }

    /// Requests new tokens, and stores them on success. Drivers send the `request_type` `RENEW`.
    pub fn renew(&mut self, request_type: &str) -> BufferedResponse {
        let body = json!({"oldSessionToken": self.session["token"], "requestType": request_type});
        let response = self.post_with("masterToken", "/session/token-request", &body);
        if let [token @ Value::String(_), master_token] =
            ["sessionToken", "masterToken"].map(|key| response.json()["data"][key].clone())
        {
            self.session = json!({"token": token, "masterToken": master_token});
        }
        response
    }

    /// Posts `body` to the SQL API, with the placeholder as the bearer token.
    pub fn statement(&mut self, body: &Value) -> BufferedResponse {
        self.post(
            "/api/v2/statements",
            &format!("Bearer {}", self.placeholder),
            body,
        )
    }

    /// Posts `body` with the session's field `token`, which is `"token"` or `"masterToken"`.
    pub fn post_with(&mut self, token: &str, path: &str, body: &Value) -> BufferedResponse {
        self.post(
            path,
            &format!("Snowflake Token={}", self.session[token]),
            body,
        )
    }

    pub fn post(&mut self, path: &str, authorization: &str, body: &Value) -> BufferedResponse {
        let headers = [
            ("authorization", authorization),
            ("content-type", "application/json"),
        ];
        self.client.call("POST", path, &headers, body.to_string())
    }
}
