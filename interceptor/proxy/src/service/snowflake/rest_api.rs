//! The routes under `/api/v2/` that accept the user's token as a bearer token.
//!
//! The list follows Snowflake's OpenAPI specifications (`snowflake-rest-api-specs`), and its manual
//! for agents and MCP servers. A route that Snowflake adds later is closed.

use http::Method;
use smallvec::SmallVec;

/// Collections in a schema, whose objects may be read, created, changed and deleted.
const SCHEMA_COLLECTIONS: &[&str] = &[
    "agents",
    "alerts",
    "artifact-repositories",
    "code-bundles",
    "cortex-search-services",
    "dynamic-tables",
    "event-tables",
    "functions",
    "iceberg-tables",
    "image-repositories",
    "notebooks",
    "pipes",
    "procedures",
    "sequences",
    "services",
    "streamlits",
    "streams",
    "tables",
    "tags",
    "tasks",
    "user-defined-functions",
    "views",
];

/// The suffixes, as in `tables/NAME:clone`, that are accepted. It omits `presigned-url`, which
/// returns a credential, and Streamlit's git actions, which take one.
const ACTIONS: &[&str] = &[
    "abort",
    "add-live-version",
    "add-version",
    "as-select",
    "call",
    "cancel",
    "clone",
    "commit",
    "convert-to-managed",
    "create-like",
    "disable",
    "enable",
    "execute",
    "execute-job",
    "feedback",
    "from-aws-glue-catalog",
    "from-delta",
    "from-iceberg-files",
    "from-iceberg-rest",
    "from-share",
    "get-tags",
    "query",
    "refresh",
    "rename",
    "resume",
    "resume-recluster",
    "run",
    "set-tags",
    "stop-all-services",
    "suggest",
    "suspend",
    "suspend-recluster",
    "swap-with",
    "undrop",
    "unset-tags",
    "use",
    "using-template",
];

/// Read-only lists below an object, as in `tasks/NAME/dependents`.
const OBJECT_DETAILS: &[&str] = &[
    "complete-graphs",
    "containers",
    "current-graphs",
    "dependents",
    "endpoints",
    "files",
    "future-grants",
    "grants",
    "grants-of",
    "grants-on",
    "images",
    "instances",
    "logs",
    "roles",
    "status",
];

const UNLISTED: BearerAccess = BearerAccess::Closed("is not a known route of the REST API");

/// Whether a route gets the user's token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum BearerAccess {
    /// It does, and `X-Snowflake-Role` selects the role.
    Open,
    /// It does unless a role is pinned, because Snowflake uses the user's default role.
    DefaultRoleOnly,
    /// It doesn't. The text completes the sentence "this route …".
    Closed(&'static str),
}

impl BearerAccess {
    /// Classifies `raw_path`, which must be unambiguous. `decoded_path` is its decoded form.
    /// Only the names of objects may be percent-encoded or in upper case.
    pub fn classify(method: &Method, raw_path: &str, decoded_path: &str) -> Self {
        let Some(relative_path) = raw_path.strip_prefix("/api/v2/") else {
            return UNLISTED;
        };
        let (resource, action) = match relative_path.split_once(':') {
            Some((resource, action)) => (resource, Some(action)),
            None => (relative_path, None),
        };
        let segments: SmallVec<[_; 8]> = resource.split('/').collect();
        // A server may end the path at a decoded `?` or `#`, or find an action after a decoded `:`.
        let delimiter_count = decoded_path.matches([':', '?', '#']).count();
        if segments.contains(&"") || delimiter_count != usize::from(action.is_some()) {
            return UNLISTED;
        }
        match &segments[..] {
            ["cortex", rest @ ..] if is_cortex_route(method, rest, action) => Self::Open,
            _ if action.is_some_and(|action| !ACTIONS.contains(&action)) => UNLISTED,
            _ => classify_resource(method, &segments),
        }
    }

    /// Returns why the route doesn't get the token, or `None` if it does.
    pub fn get_denial(self, is_role_pinned: bool) -> Option<&'static str> {
        match self {
            Self::Closed(cause) => Some(cause),
            Self::DefaultRoleOnly if is_role_pinned => Some(
                "runs with the user's default role, and the policy sets `role`; remove `role` and \
                 use a token that is restricted to one role",
            ),
            Self::Open | Self::DefaultRoleOnly => None,
        }
    }
}

fn is_cortex_route(method: &Method, segments: &[&str], action: Option<&str>) -> bool {
    match (method.as_str(), segments, action) {
        ("POST", ["inference"], Some("complete" | "embed"))
        | ("POST", ["agent"], Some("run"))
        | ("POST", ["v1", "chat", "completions"] | ["v1", "messages"], None)
        | ("POST", ["agent", "runs", _, "cancel"], None)
        | ("GET", ["models"] | ["agent", "runs", _], None)
        | ("GET", ["analyst", "agentic-optimization"], None)
        | ("GET" | "POST" | "DELETE", ["threads"] | ["threads", _], None) => true,
        ("POST", ["analyst", operation], None) => matches!(
            *operation,
            "agentic-optimizations"
                | "fast-generation"
                | "feedback"
                | "filters-and-metrics-suggestions"
                | "message"
                | "pre-selection"
                | "verified-query-suggestions"
        ),
        _ => false,
    }
}

fn classify_resource(method: &Method, segments: &[&str]) -> BearerAccess {
    use BearerAccess::{Closed, DefaultRoleOnly, Open};
    let (collection, object_path, is_in_schema) = match segments {
        ["databases", _, "schemas", _, collection, rest @ ..] if rest.len() <= 2 => {
            (*collection, rest, true)
        }
        [
            "databases",
            _,
            collection @ ("schemas" | "database-roles"),
            rest @ ..,
        ]
        | [collection, rest @ ..] => (*collection, rest, false),
        [] => return UNLISTED,
    };
    let is_get = method == Method::GET;
    let is_known_route = match object_path {
        [] | [_] => matches!(method.as_str(), "GET" | "POST" | "PUT" | "DELETE"),
        [_, detail] => is_get && OBJECT_DETAILS.contains(detail),
        _ => false,
    };
    let open_if_known = if is_known_route { Open } else { UNLISTED };
    let read_only = |cause| if is_get { open_if_known } else { Closed(cause) };
    match (collection, is_in_schema) {
        (_, true) if SCHEMA_COLLECTIONS.contains(&collection) => open_if_known,
        ("mcp-servers", true) if is_known_route => DefaultRoleOnly,
        ("databases" | "schemas" | "warehouses" | "compute-pools", false)
        | ("code-bundle-executions", false) => open_if_known,
        ("results", false) if is_get => open_if_known,
        ("grants", false) if is_get && object_path.len() == 2 => Open,
        ("stages", true) => read_only("can set a stage's credentials"),
        ("users" | "roles" | "database-roles" | "grants", false) => {
            read_only("changes users, roles or grants")
        }
        ("network-policies", false) | ("network-rules" | "password-policies", true) => {
            read_only("changes a security policy")
        }
        ("secrets", true) | ("accounts" | "managed-accounts", false) => {
            Closed("can set or return a credential")
        }
        ("api-integrations" | "catalog-integrations" | "notification-integrations", false)
        | ("external-volumes", false) => Closed("manages an integration"),
        _ => UNLISTED,
    }
}
