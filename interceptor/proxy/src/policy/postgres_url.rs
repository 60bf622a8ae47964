//! Parses a PostgreSQL connection URL. It borrows the text, so the password has only zeroed copies.

use percent_encoding::percent_decode_str;
use zeroize::Zeroizing;

use crate::base::host::{Address, Endpoint, Host};
use crate::base::value::ValueError;

pub(super) const DEFAULT_PORT: u16 = 5432;
/// The parameters that are copied to the kit's URL. An unknown one could hold a secret.
const CLIENT_PARAMETERS: [&str; 10] = [
    "application_name",
    "connect_timeout",
    "connection_limit",
    "pgbouncer",
    "pool_timeout",
    "prepared_statement_cache_size",
    "schema",
    "search_path",
    "statement_cache_size",
    "target_session_attrs",
];
/// These would select another server or login than the rest of the URL does.
const UNSUPPORTED_PARAMETERS: [&str; 11] = [
    "dbname",
    "host",
    "hostaddr",
    "passfile",
    "password",
    "port",
    "replication",
    "service",
    "sslcert",
    "sslkey",
    "user",
];

/// The parameters of a URL that apply to the engine's connection to the server.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct ConnectionOptions {
    /// The `options` start-up parameter.
    pub options: Option<String>,
    /// `channel_binding=require`
    pub requires_channel_binding: bool,
    /// `sslnegotiation=direct`
    pub uses_direct_tls: bool,
}

/// The parts of `postgresql://user:password@host:port/database?parameters`.
pub(crate) struct PostgresUrl<'a> {
    pub scheme: &'a str,
    pub endpoint: Endpoint,
    pub user: Option<String>,
    /// As written, and decoded.
    pub password: Option<(&'a str, Zeroizing<String>)>,
    pub database: Option<String>,
    pub client_query: String,
    pub connection: ConnectionOptions,
}

impl<'a> PostgresUrl<'a> {
    /// Returns `None` if `text` has no PostgreSQL scheme. No error quotes `text`.
    pub fn parse(text: &'a str) -> Result<Option<Self>, ValueError> {
        let Some((scheme, rest)) = text.split_once("://").filter(|(it, _)| is_scheme(it)) else {
            return Ok(None);
        };
        let (user_info, rest) = rest.rsplit_once('@').unwrap_or(("", rest));
        // Parsers disagree on where such a password ends, so a part of it could become the host.
        if user_info.contains(['/', '?', '#']) || rest.contains('#') {
            return Err(ValueError::new(
                "the URL is ambiguous; percent-encode each `/`, `?`, `#` and `@` in its values",
            ));
        }
        let (user, password) = user_info.split_once(':').unwrap_or((user_info, ""));
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (authority, database) = rest.split_once('/').unwrap_or((rest, ""));
        let address: Address<Host> = authority.parse().map_err(|_| {
            ValueError::new("the URL needs one host name or address, and a port from 1 to 65535")
        })?;
        let mut url = Self {
            scheme,
            endpoint: address.to_endpoint(DEFAULT_PORT),
            user: decode_part("user", user)?.map(|it| it.to_string()),
            password: decode_part("password", password)?.map(|decoded| (password, decoded)),
            database: decode_part("database", database)?.map(|it| it.to_string()),
            client_query: String::new(),
            connection: ConnectionOptions::default(),
        };
        query.split('&').try_for_each(|it| url.add_parameter(it))?;
        Ok(Some(url))
    }

    fn add_parameter(&mut self, parameter: &str) -> Result<(), ValueError> {
        let (name, value) = parameter.split_once('=').unwrap_or((parameter, ""));
        match name {
            "options" => {
                self.connection.options = decode_part("`options`", value)?.map(|it| it.to_string());
            }
            "channel_binding" => self.connection.requires_channel_binding = value == "require",
            "sslnegotiation" => self.connection.uses_direct_tls = value == "direct",
            _ if UNSUPPORTED_PARAMETERS.contains(&name) => {
                return Err(ValueError::new(format!(
                    "the URL's parameter `{name}` is not supported; write the URL as \
                     postgresql://USER:PASSWORD@HOST:PORT/DATABASE"
                )));
            }
            _ if CLIENT_PARAMETERS.contains(&name) => {
                let is_first = self.client_query.is_empty();
                self.client_query.push(if is_first { '?' } else { '&' });
                self.client_query.push_str(parameter);
            }
            _ => {}
        }
        Ok(())
    }
}

/// Accepts SQLAlchemy's `postgresql+DRIVER` too.
fn is_scheme(text: &str) -> bool {
    let (name, driver) = text.split_once('+').unwrap_or((text, ""));
    matches!(&*name.to_ascii_lowercase(), "postgres" | "postgresql")
        && (driver.bytes()).all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
}

/// Returns `None` if `text` is empty. `part_name` names it in an error.
fn decode_part(part_name: &str, text: &str) -> Result<Option<Zeroizing<String>>, ValueError> {
    let mut bytes = Zeroizing::new(Vec::with_capacity(text.len()));
    bytes.extend(percent_decode_str(text));
    match std::str::from_utf8(&bytes) {
        Ok("") => Ok(None),
        Ok(decoded) if !decoded.contains(char::is_control) => Ok(Some(decoded.to_owned().into())),
        _ => Err(ValueError::new(format!(
            "the URL's {part_name} has a control character or invalid UTF-8; write `%` as `%25`"
        ))),
    }
}
