//! The bearer token on Cortex and Snowflake's REST API, and `routes` on a Snowflake service.

use interceptor_proxy::service::explain_request;

use super::snowflake::{
    ACCOUNT_HOST, BEARER, JSON, SESSION, create_account_authorizer, create_request,
};
use super::*;
use Reason::*;

/// `~` stands for a schema's path.
const OPEN_ROUTES: [&str; 17] = [
    "POST cortex/v1/chat/completions",
    "POST cortex/v1/messages",
    "POST cortex/inference:complete",
    "POST cortex/analyst/message",
    "POST cortex/agent:run",
    "DELETE cortex/threads/17",
    "POST ~/agents/HELPER:run",
    "POST ~/cortex-search-services/Docs:query",
    "GET databases",
    "PUT databases/DB/schemas/S",
    "POST ~/tables:as-select",
    "GET ~/tables/%22my%20tokens%22",
    "POST ~/procedures/P(VARCHAR):call",
    "GET ~/stages/S/files",
    "POST warehouses/WH:resume",
    "GET roles/R/grants",
    "GET results/01b-2",
];
const MCP_ROUTE: &str = "POST ~/mcp-servers/TOOLS";
const CLOSED_ROUTES: [&str; 29] = [
    "GET cortex/analyst/token",
    "POST users/U/programmatic-access-tokens",
    "POST users",
    "PUT users/U",
    "POST users/U/grants",
    "POST roles/R/grants:revoke",
    "POST grants/role/R/table/T/privileges",
    "POST databases/DB/database-roles/R/grants",
    "POST databases/DB/replication:enable",
    "POST accounts",
    "POST managed-accounts",
    "GET api-integrations/I",
    "POST catalog-integrations",
    "DELETE network-policies/P",
    "POST ~/network-rules",
    "POST ~/password-policies",
    "GET ~/secrets/S",
    "POST ~/stages",
    "POST ~/stages/S/files/a.csv:presigned-url",
    "POST ~/streamlits/S:pull",
    "POST ~/tables/T:new-action",
    "POST ~/tables/T%3Anew-action",
    "POST ~/tables/T:clone:new-action",
    "POST ~/%73ecrets",
    "POST ~/new-collection",
    "POST databases/DB/schemas/S%3F/tables",
    "POST Users",
    "POST databases//schemas/S/tables",
    "PATCH databases/DB",
];

fn expand_route(route: &str) -> String {
    (route.replacen(' ', " /api/v2/", 1)).replace('~', "databases/DB/schemas/S")
}

#[test]
fn open_route_gets_token_type_and_pinned_role() {
    let authorizer = create_account_authorizer("role = 'ANALYST'\ntoken_type = 'pat'");
    for line in OPEN_ROUTES.map(expand_route) {
        let sent = create_request(&line, &[BEARER, JSON], "{ }").forward(&authorizer);
        let sent = sent.unwrap_or_else(|refusal| panic!("{line}: {refusal}"));
        assert_eq!(sent.get_header("authorization"), format!("Bearer {SECRET}"));
        assert_eq!(sent.get_header("x-snowflake-role"), "ANALYST");
        assert_eq!(
            sent.get_header("x-snowflake-authorization-token-type"),
            "PROGRAMMATIC_ACCESS_TOKEN"
        );
        assert_eq!(sent.body, b"{ }");
    }
}

#[test]
fn closed_route_refuses_bearer_token() {
    for line in CLOSED_ROUTES.map(expand_route) {
        let refusal =
            create_request(&line, &[BEARER], "").get_refusal_reason(&create_account_authorizer(""));
        assert_eq!(refusal, Some(PlaceholderMisuse), "{line}");
    }
}

#[test]
fn open_route_refuses_method_override_other_role_and_placeholder_in_body() {
    let authorizer = create_account_authorizer("role = 'analyst'");
    let (users, chat) = ("GET /api/v2/users", "POST /api/v2/cortex/v1/messages");
    for (line, header, body, expected) in [
        (users, "X-Snowflake-Role: \"ANALYST\"", "", None),
        (
            users,
            "X-Snowflake-Role: \"analyst\"",
            "",
            Some(RouteNotAllowed),
        ),
        (
            users,
            "X_Snowflake_Role: SYSADMIN",
            "",
            Some(RouteNotAllowed),
        ),
        (
            users,
            "X-HTTP-Method-Override: POST",
            "",
            Some(MalformedRequest),
        ),
        (
            "GET /api/v2/users?_method=POST",
            JSON,
            "",
            Some(MalformedRequest),
        ),
        (users, JSON, r#"{"_method":"POST"}"#, Some(MalformedRequest)),
        (chat, JSON, r#"{"content":"<P>"}"#, Some(PlaceholderMisuse)),
    ] {
        let refusal = create_request(line, &[BEARER, header], body).get_refusal_reason(&authorizer);
        assert_eq!(refusal, expected, "{line} {header} {body}");
    }
}

#[test]
fn mcp_server_refuses_bearer_token_if_role_is_pinned() {
    let call = create_request(&expand_route(MCP_ROUTE), &[BEARER], "");
    let sent = call.forward(&create_account_authorizer("")).unwrap();
    assert_eq!(sent.get_header("authorization"), format!("Bearer {SECRET}"));
    let refusal = call
        .forward(&create_account_authorizer("role = 'ANALYST'"))
        .unwrap_err();
    assert!(refusal.message.contains("default role"), "{refusal}");
}

#[test]
fn sql_api_gets_stored_name_of_pinned_role() {
    for (role, expected) in [
        ("analyst_1", "ANALYST_1"),
        ("\"Data \"\"Team\"\"\"", "Data \"Team\""),
        ("data-team", "data-team"),
    ] {
        let statement = create_request("POST /api/v2/statements", &[BEARER, JSON], "{}");
        let sent = statement.forward(&create_account_authorizer(&format!("role = '{role}'")));
        assert_eq!(sent.unwrap().parse_json()["role"], expected);
    }
}

#[test]
fn routes_narrow_but_never_widen_built_in_rules() {
    let denying = create_account_authorizer("routes.deny = ['* /api/v2/cortex/**']");
    let allowing = create_account_authorizer("routes.allow = ['GET|POST /api/v2/users']");
    for (authorizer, line, header, expected) in [
        (
            &denying,
            "POST /api/v2/cortex/agent:run",
            BEARER,
            Some(RouteNotAllowed),
        ),
        (
            &denying,
            "POST /api/v2/Cortex//agent:run",
            SESSION,
            Some(RouteNotAllowed),
        ),
        (&denying, "GET /monitoring/queries//01b", SESSION, None),
        (&allowing, "GET /api/v2/users", BEARER, None),
        (
            &allowing,
            "POST /api/v2/users",
            BEARER,
            Some(PlaceholderMisuse),
        ),
        (
            &allowing,
            "POST /api/v2/statements",
            BEARER,
            Some(RouteNotAllowed),
        ),
    ] {
        let refusal = create_request(line, &[header], "").get_refusal_reason(authorizer);
        assert_eq!(refusal, expected, "{line}");
    }
}

#[test]
fn explanation_agrees_with_authorization() {
    for settings in ["", "role = 'ANALYST'", "routes.deny = 'POST /**'"] {
        let authorizer = create_account_authorizer(settings);
        for route in OPEN_ROUTES.iter().chain(&CLOSED_ROUTES).chain([&MCP_ROUTE]) {
            let line = expand_route(route);
            let (method, path) = line.split_once(' ').unwrap();
            let url = format!("https://{ACCOUNT_HOST}{path}").parse().unwrap();
            let explanation = explain_request(&authorizer, &method.parse().unwrap(), &url);
            let is_accepted = |header| {
                create_request(&line, &[header], "")
                    .forward(&authorizer)
                    .is_ok()
            };
            assert_eq!(explanation.is_ok(), is_accepted(SESSION), "{line}");
            let is_injected = explanation.is_ok_and(|it| it.injects_at.is_some());
            assert_eq!(is_injected, is_accepted(BEARER), "{line}");
        }
    }
}
