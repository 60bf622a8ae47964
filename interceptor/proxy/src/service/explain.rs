//! Reports which rule permits a method and a URL, for `interceptor check`.

use http::{Method, Uri};

use super::authorizer::{Authorization, Authorizer};
use super::http_service::get_api_host;
use super::{allowed_hosts, routes};
use crate::authz::{Scope, head};
use crate::base::host::Endpoint;
use crate::base::origin::Origin;
use crate::base::refusal::{Reason, Refusal};
use crate::policy::{AuthField, PathField};

/// Why a request is permitted.
pub struct Explanation {
    pub service: Option<String>,
    pub upstream: Endpoint,
    /// The fields that get the credential if they hold the placeholder.
    pub injects_at: Option<String>,
    pub rule: String,
}

/// Authorizes `method` and `url` with no headers, and describes the result.
pub fn explain_request(
    authorizer: &Authorizer,
    method: &Method,
    url: &Uri,
) -> Result<Explanation, Refusal> {
    let origin = parse_origin(url).ok_or_else(|| {
        Reason::MalformedRequest.with_message("the URL needs http:// or https:// and a host")
    })?;
    let mut explanation = Explanation {
        service: None,
        upstream: origin.endpoint.clone(),
        injects_at: None,
        rule: "[allow] tcp: relayed unread".to_owned(),
    };
    if authorizer.authorize_tunnel(&origin.endpoint).is_ok() {
        return Ok(explanation);
    }
    let head =
        head::create_without_headers(method, &fill_path_fields(authorizer, &origin, method, url));
    let permit = match authorizer.authorize(&origin, &head)? {
        Authorization::Complete(request) => request.permit,
        Authorization::Pending(pending) => pending.request.permit,
    };
    explanation.upstream = permit.upstream;
    match permit.scope {
        Scope::Service(_) if permit.is_host_shared => {
            let host = get_api_host(authorizer.services(), &origin);
            let (mut names, mut labels, mut rules) = (Vec::new(), Vec::new(), Vec::new());
            for api in host.list_permitting_services(&head) {
                let (name, description) = (&api.context.name, api.describe_rule(&origin, &head));
                names.push(name.to_string());
                labels.extend((description.injection_labels).map(|it| format!("{it} for {name}")));
                rules.push(description.rule);
            }
            explanation.service = Some(names.join(", "));
            explanation.injects_at = (!labels.is_empty()).then(|| labels.join(", and "));
            explanation.rule = rules.join(", ");
        }
        Scope::Service(index) => {
            let service = &authorizer.services()[index];
            let description = service.describe_rule(&origin, &head);
            explanation.service = Some(service.context().name.to_string());
            explanation.injects_at = description.injection_labels;
            explanation.rule = description.rule;
        }
        Scope::Storage(index) => {
            let name = &authorizer.services()[index].context().name;
            explanation.rule = format!("[service.{name}] stages");
        }
        Scope::Public => {
            if let Some(entry) = allowed_hosts::find_entry(&authorizer.policy.allow, &origin) {
                explanation.rule = routes::describe_rule("[allow]", &entry.routes, &origin, &head);
            }
        }
    }
    Ok(explanation)
}

/// Returns `url` with the placeholder in each `path` field. The user has no placeholder to write.
fn fill_path_fields(authorizer: &Authorizer, origin: &Origin, method: &Method, url: &Uri) -> Uri {
    let mut path = url.path().to_owned();
    let services = authorizer.services().iter();
    let services = services.filter(|service| service.serves(&origin.endpoint));
    for api in services.filter_map(|service| service.as_api()) {
        for field in &api.settings.inject {
            if let AuthField::Path(template) = field
                && let PathField::At(range) =
                    template.locate_field(method, &origin.endpoint.host, &path)
            {
                path.replace_range(range, api.context.placeholder.as_str());
            }
        }
    }
    let mut parts = url.clone().into_parts();
    let query = url.query().map_or(String::new(), |it| format!("?{it}"));
    parts.path_and_query = (path + &query).parse().ok();
    Uri::from_parts(parts).unwrap_or_else(|_| url.clone())
}

fn parse_origin(url: &Uri) -> Option<Origin> {
    let (is_tls, default_port) = match url.scheme_str()? {
        "https" => (true, 443),
        "http" => (false, 80),
        _ => return None,
    };
    let endpoint = Endpoint {
        host: url.host()?.parse().ok()?,
        port: url.port_u16().unwrap_or(default_port),
    };
    Some(Origin { endpoint, is_tls })
}
