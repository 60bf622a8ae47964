//! Checks logins, renewals and logouts. The sandbox controls every field of them.

use std::sync::atomic::Ordering::Relaxed;

use http::Uri;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::account::Snowflake;
use super::logout_queue::MAX_PENDING_LOGOUTS;
use crate::authz::json_object::JsonObject;
use crate::authz::{Injection, InjectionTarget, query};
use crate::base::refusal::{Reason, Refusal};

pub(super) const TOKEN_LABEL: &str = "json:data.TOKEN";

/// The login fields for other kinds of credentials.
const OTHER_CREDENTIAL_KEYS: [&str; 6] = [
    "PASSWORD",
    "PASSCODE",
    "RAW_SAML_RESPONSE",
    "SAML_RESPONSE",
    "PROOF_KEY",
    "ID_TOKEN",
];
/// The authenticators with which drivers send a password or a token. The engine replaces them.
const ACCEPTED_AUTHENTICATORS: [&str; 3] = ["SNOWFLAKE", "OAUTH", "PROGRAMMATIC_ACCESS_TOKEN"];
const ROLE_KEYS: [&str; 3] = ["ROLE", "ROLE_NAME", "roleName"];

impl Snowflake {
    /// Checks a login's `body`, sets the pinned role in it, and returns its injection.
    pub(super) fn authorize_login(&self, mut body: JsonObject<'_>) -> Result<Injection, Refusal> {
        if self.replica.is_logout_queue_full.load(Relaxed) {
            return Err(Reason::LimitExceeded.with_message(format!(
                "this sandbox has reached the limit of {MAX_PENDING_LOGOUTS} Snowflake sessions \
                 whose logout is pending; logins resume when Snowflake confirms a logout"
            )));
        }
        let has_placeholder = self.mark_token_field(&mut body)?;
        self.context.check_document(&body)?;
        let refuse_token =
            || Refusal::foreign_credential("the login's data.TOKEN or data.PASSWORD", "Snowflake");
        let data = body.get_object("data")?.filter(|_| has_placeholder);
        let data = data.ok_or_else(refuse_token)?;
        self.check_login_fields(data)?;
        if let Some(role) = &self.role {
            override_roles(data, role);
            if let Some(parameters) = data.get_object("SESSION_PARAMETERS")? {
                override_roles(parameters, role);
            }
        }
        let parts = body.serialize_around_marker().ok_or_else(refuse_token)?;
        Ok((self.context).create_injection(InjectionTarget::Body, TOKEN_LABEL, parts))
    }

    /// Marks `data.TOKEN` as the injection point if it or `data.PASSWORD` is the placeholder.
    /// Returns whether one is.
    fn mark_token_field(&self, body: &mut JsonObject<'_>) -> Result<bool, Refusal> {
        let has_exact_key = body.has_exact_key("data");
        let Some(data) = body.get_object("data")?.filter(|_| has_exact_key) else {
            return Ok(false);
        };
        let mut is_placeholder = |key| -> Result<bool, Refusal> {
            let placeholder = self.context.placeholder.as_str();
            // Some drivers include a token file's trailing newline.
            let value = data.get_string(key)?.filter(|_| data.has_exact_key(key));
            Ok(value.is_some_and(|value| value.trim_ascii_end() == placeholder))
        };
        match (is_placeholder("TOKEN")?, is_placeholder("PASSWORD")?) {
            (false, false) => return Ok(false),
            (true, false) => {}
            (true, true) => {
                return Err(Reason::PlaceholderMisuse.with_message(
                    "the login has the placeholder as both its password and its token; pass only one",
                ));
            }
            (false, true) if data.get_string("TOKEN")?.is_some() => {
                return Err(Refusal::foreign_credential(
                    "the login's data.TOKEN",
                    "Snowflake",
                ));
            }
            (false, true) => data.remove("PASSWORD"),
        }
        data.mark_injection_point("TOKEN");
        Ok(true)
    }

    /// Refuses other credentials and authenticators, and sets the authenticator and the user.
    fn check_login_fields(&self, data: &mut JsonObject<'_>) -> Result<(), Refusal> {
        for key in OTHER_CREDENTIAL_KEYS {
            if data.get_string(key)?.is_some() {
                let location = format_args!("the login's data.{key}");
                return Err(Refusal::foreign_credential(location, "Snowflake"));
            }
        }
        let is_accepted = |actual: String| {
            (ACCEPTED_AUTHENTICATORS.iter()).any(|name| name.eq_ignore_ascii_case(&actual))
        };
        if !data.get_string("AUTHENTICATOR")?.is_none_or(is_accepted) {
            return Err(Reason::PlaceholderMisuse.with_message(
                "the login's authenticator is not supported: remove it, and pass the placeholder \
                 as the password",
            ));
        }
        data.set_string("AUTHENTICATOR", self.get_authenticator());
        if let Some(user) = &self.user {
            data.set_string("LOGIN_NAME", user);
        }
        let account_name = data.get_string("ACCOUNT_NAME")?;
        account_name.map_or(Ok(()), |name| self.check_account_name(&name))
    }

    /// Returns the login's `url` with the pinned role in place of any that the sandbox requested.
    pub(super) fn override_login_role(&self, url: &Uri) -> Result<Option<Uri>, Refusal> {
        let Some(role) = &self.role else {
            return Ok(None);
        };
        let is_role_key =
            |name: &str| (ROLE_KEYS.iter()).any(|key| key.eq_ignore_ascii_case(name.trim()));
        let mut target = format!("{}?", url.path());
        for parameter in query::parse_parameters(url).filter(|it| !is_role_key(&it.name)) {
            target.extend([&query::get_path_and_query(url)[parameter.range], "&"]);
        }
        target.push_str("roleName=");
        let encoded_role = utf8_percent_encode(role, NON_ALPHANUMERIC);
        target.extend(encoded_role.map(|part| if part == "%5F" { "_" } else { part }));
        let refuse = |_| Reason::MalformedRequest.with_message("the login's URL is too long");
        target.parse().map(Some).map_err(refuse)
    }
}

fn override_roles(fields: &mut JsonObject<'_>, role: &str) {
    for key in ROLE_KEYS {
        if fields.has_key(key) {
            fields.set_string(key, role);
        }
    }
}

/// Returns whether `url` is unambiguously a logout. The engine doesn't close a session that it has
/// removed, so it must be certain that a successful response means the session is closed.
pub(super) fn is_logout(url: &Uri) -> bool {
    let mut pairs = url.query().unwrap_or_default().split('&');
    pairs.any(|pair| pair == "delete=true") && query::find_parameters(url, "delete").count() == 1
}
