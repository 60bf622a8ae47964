use super::*;

fn load_preset_service(name: &str, keys: &str) -> Service {
    let policy = parse_policy(&format!("[service.{name}]\ntoken.env = 'T'\n{keys}"));
    policy.services[0].clone()
}

#[test]
fn all_presets_load_together_with_only_token() {
    // A subscription preset replaces the one that it shares its fields with.
    let tables = (Preset::list_names().into_iter()).filter(|name| !name.ends_with("-subscription"));
    let tables = tables.map(|name| format!("[service.{name}]\ntoken.env = 'T'\n"));
    let policy = parse_policy(&tables.collect::<String>());
    assert_eq!(policy.services.len(), 11);
    for service in &policy.services {
        let error_body = get_http_settings(service).error_body.as_ref().unwrap();
        assert!(error_body.to_string().contains("{message}"));
    }
}

#[test]
fn subscription_preset_has_denials_of_api_preset() {
    let get_denials = |name| {
        Preset::find_by_name(name)
            .unwrap()
            .toml
            .split_once("routes.deny")
            .unwrap()
            .1
    };
    assert_eq!(
        get_denials("anthropic-subscription"),
        get_denials("anthropic")
    );
}

#[test]
fn preset_variable_yields_to_listed_variable() {
    assert_eq!(
        load_preset_service("openai", "").env,
        ["OPENAI_API_KEY", "CODEX_API_KEY"]
    );
    let other = "[service.proxy]\nhosts = 'a.test'\ninject = 'bearer'\ntoken.env = 'T'\nenv = 'CODEX_API_KEY'";
    assert_eq!(load_preset_service("openai", other).env, ["OPENAI_API_KEY"]);
}

#[test]
fn preset_text_loads_under_another_name() {
    for preset in Preset::all() {
        let copy = preset.toml.replace("# token =", "token =");
        let policy =
            parse_policy(&copy.replace(&format!("service.{}", preset.name), "service.mine"));
        assert!(!get_http_settings(&policy.services[0]).routes.is_empty());
    }
}

#[test]
fn service_keys_override_preset_except_deny_routes() {
    let service = load_preset_service(
        "work",
        "preset = 'GitHub'
         hosts = 'ghe.test'
         env = 'GH_ENTERPRISE_TOKEN'
         routes = { allow = '/api/v3/repos/acme/**', deny = 'DELETE /**' }",
    );
    assert_eq!(service.env, ["GH_ENTERPRISE_TOKEN"]);
    assert_eq!(service.placeholder_prefix, "ghp_");
    assert_eq!(
        get_http_settings(&service).hosts,
        ["ghe.test".parse().unwrap()]
    );
    assert_verdicts(
        &get_http_settings(&service).routes,
        "allowed  POST /api/v3/repos/acme/app/issues
         denied   POST /api/v3/repos/acme/app/keys
         denied   DELETE /api/v3/repos/acme/app
         unlisted GET /api/v3/user",
    );
}

#[test]
fn presets_deny_only_credential_issuing_routes() {
    for (name, table) in [
        (
            "github",
            "denied  POST /user/keys
             denied  POST /repositories/1/keys
             denied  POST /app/installations/1/access_tokens
             denied  POST /orgs/acme/actions/runners/registration-token
             allowed POST /acme/keys.git/git-receive-pack
             allowed GET /repos/acme/app/branches/feature%2Fx
             allowed PUT /repos/acme/app/contents/src/keys",
        ),
        (
            "gitlab",
            "denied  POST /api/v4/personal_access_tokens/self/rotate
             denied  POST /api/v4/projects/acme%2Fteam%2Fapp/access_tokens.json
             denied  POST /api/v4/users/1/keys
             denied  GET /api/v4/groups/1/variables
             denied  GET /jwt/auth
             denied  GET /api/v4/projects/acme%2Fapp/variables
             denied  GET /api/v4/projects/1%2Fvariables
             denied  GET /api/v4/projects/acme%252Fapp%2Fvariables
             denied  GET /api/v4/projects/1/pipelines/2/variables.json
             denied  GET /api/v4/projects/acme%2Fapp/pipeline_schedules/2
             denied  GET /api/v4/admin/ci/variables
             denied  GET /api/v4/projects/1/packages/conan/v2/users/authenticate
             allowed GET /api/v4/projects/acme%2Fvariables
             allowed POST /api/v4/projects/acme%2Fvariables/merge_requests
             allowed POST /acme/app.git/info/lfs/objects/batch
             allowed POST /api/v4/projects/acme%2Fapp/merge_requests
             allowed GET /api/v4/projects/1/repository/files/tf%2Fvariables%2Etf/raw",
        ),
        (
            "openai",
            "denied  POST /v1/organization/admin_api_keys
             denied  POST /v1/realtime/client_secrets
             denied  POST /v1/realtime/sessions
             allowed POST /v1/responses",
        ),
        (
            "anthropic",
            "denied  POST /v1/tunnels/1/reveal_token
             denied  GET /v1/environments/1/work/poll
             allowed POST /v1/messages/count_tokens",
        ),
        (
            "gemini",
            "denied  POST /v1alpha/auth_tokens
             allowed GET //ws/google.ai.generativelanguage.v1beta.GenerativeService.Bidi
             allowed POST /v1beta/models/flash:streamGenerateContent",
        ),
        (
            "stripe",
            "denied  POST /v1/ephemeral_keys
             denied  POST /v1/stripecli/sessions
             denied  POST /v1/billing_portal/sessions
             allowed POST /v1/customers",
        ),
        (
            "slack",
            "denied GET /api/oauth.v2.exchange\ndenied POST /api/api.test\nallowed POST /api/chat.postMessage",
        ),
        ("linear", "denied POST /oauth/token\nallowed POST /graphql"),
        (
            "notion",
            "denied POST /v1/oauth/token\nallowed POST /v1/search",
        ),
        (
            "huggingface",
            "denied  GET /api/spaces/acme/m/jwt
             allowed GET /api/models/acme/m/xet-write-token/main
             allowed GET /acme/m/resolve/refs%2Fpr%2F1/config.json",
        ),
    ] {
        assert_verdicts(
            &get_http_settings(&load_preset_service(name, "")).routes,
            table,
        );
    }
}
