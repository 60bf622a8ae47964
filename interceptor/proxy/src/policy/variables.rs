//! The environment variables that the kit or `run` sets. A service's `env` must not list them.

/// The variables that contain the path of the CA bundle. All except `NODE_EXTRA_CA_CERTS` replace
/// the client's default roots.
pub const BUNDLE_VARIABLES: [&str; 13] = [
    "AWS_CA_BUNDLE",
    "CARGO_HTTP_CAINFO",
    "CONDA_SSL_VERIFY",
    "CURL_CA_BUNDLE",
    "DENO_CERT",
    "GIT_SSL_CAINFO",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
    "HTTPLIB2_CA_CERTS",
    "NODE_EXTRA_CA_CERTS",
    "NPM_CONFIG_CAFILE",
    "PIP_CERT",
    "REQUESTS_CA_BUNDLE",
    "SSL_CERT_FILE",
];

const OTHER_VARIABLES: [&str; 24] = [
    "AWS_CONFIG_FILE",
    "AWS_DEFAULT_REGION",
    "AWS_REGION",
    "GIT_CONFIG_SYSTEM",
    "GIT_TERMINAL_PROMPT",
    "GOOGLE_APPLICATION_CREDENTIALS",
    "HOME",
    "JAVA_TOOL_OPTIONS",
    "LOGNAME",
    "PATH",
    "SF_OCSP_RESPONSE_CACHE_SERVER_ENABLED",
    "SF_SKIP_TOKEN_FILE_PERMISSIONS_VERIFICATION",
    "SF_SKIP_WARNING_FOR_READ_PERMISSIONS_ON_CONFIG_FILE",
    "SNOWFLAKE_ACCOUNT",
    "SNOWFLAKE_AUTHENTICATOR",
    "SNOWFLAKE_DATABASE",
    "SNOWFLAKE_DISABLE_PLATFORM_DETECTION",
    "SNOWFLAKE_HOME",
    "SNOWFLAKE_HOST",
    "SNOWFLAKE_ROLE",
    "SNOWFLAKE_SCHEMA",
    "SNOWFLAKE_USER",
    "SNOWFLAKE_WAREHOUSE",
    "USER",
];

/// The variables that were reserved when sandbox record version 1 was released.
const RECORD_V1_VARIABLES: [&str; 8] = [
    "CURL_CA_BUNDLE",
    "HOME",
    "NODE_EXTRA_CA_CERTS",
    "PATH",
    "REQUESTS_CA_BUNDLE",
    "SNOWFLAKE_ACCOUNT",
    "SNOWFLAKE_HOST",
    "SSL_CERT_FILE",
];

/// Returns whether `name` is reserved even in a policy that an earlier release stored.
pub(super) fn is_reserved_in_stored_policy(name: &str) -> bool {
    RECORD_V1_VARIABLES.contains(&name)
}

/// Returns whether the kit or `run` sets `name` to something other than a placeholder.
pub fn is_reserved_variable(name: &str) -> bool {
    BUNDLE_VARIABLES.contains(&name) || OTHER_VARIABLES.contains(&name)
}
