//! Parses a method and a URL into a call of the API.

use std::fmt::Display;
use std::str::FromStr;

use http::{Method, Uri};

use crate::kit::ArchiveFormat;
use crate::registry::error::{ApiError, ErrorCode, WithCode};
use crate::registry::filter::SandboxFilter;
use crate::registry::id::SandboxId;
use crate::registry::types::SandboxSelector;

#[derive(Debug, PartialEq, Eq)]
pub enum Call {
    Health,
    Metrics,
    OpenApi,
    List(SandboxFilter),
    Show(SandboxId),
    Create(SandboxId),
    Place(SandboxId),
    Update(SandboxId),
    ShowPolicy(SandboxId),
    Bind(SandboxId),
    Renew(SandboxId),
    ExportKit(SandboxId, ArchiveFormat),
    ListTemplates,
    SaveTemplate(SandboxId),
    DeleteTemplate(SandboxId),
    Detach {
        selection: SandboxSelector,
        release: bool,
    },
}

impl Call {
    pub fn parse(method: &Method, uri: &Uri) -> Result<Self, ApiError> {
        let segments: Vec<&str> = uri.path().split('/').skip(1).collect();
        let mut query = Query::parse(uri);
        let parse = |id: &str| id.parse::<SandboxId>().with_code(ErrorCode::InvalidRequest);
        let call = match (method.as_str(), segments.as_slice()) {
            ("GET", ["health"]) => Self::Health,
            ("GET", ["metrics"]) => Self::Metrics,
            ("GET", ["openapi.json"]) => Self::OpenApi,
            ("GET", ["v1", "sandboxes"]) => Self::List(query.take_filter()?),
            ("GET", ["v1", "sandboxes", id]) => Self::Show(parse(id)?),
            ("PUT", ["v1", "sandboxes", id]) => Self::Create(parse(id)?),
            ("PUT", ["v1", "sandboxes", id, "placement"]) => Self::Place(parse(id)?),
            ("PUT", ["v1", "sandboxes", id, "policy"]) => Self::Update(parse(id)?),
            ("GET", ["v1", "sandboxes", id, "policy"]) => Self::ShowPolicy(parse(id)?),
            ("PUT", ["v1", "sandboxes", id, "subject"]) => Self::Bind(parse(id)?),
            ("PUT", ["v1", "sandboxes", id, "ttl"]) => Self::Renew(parse(id)?),
            ("GET", ["v1", "sandboxes", id, "kit"]) => {
                Self::ExportKit(parse(id)?, query.take_parsed("format")?.unwrap_or_default())
            }
            ("GET", ["v1", "templates"]) => Self::ListTemplates,
            ("PUT", ["v1", "templates", name]) => Self::SaveTemplate(parse(name)?),
            ("DELETE", ["v1", "templates", name]) => Self::DeleteTemplate(parse(name)?),
            ("DELETE", ["v1", "sandboxes"]) => Self::Detach {
                selection: SandboxSelector::Subject(query.take_required("subject")?),
                release: query.take_flag("release")?.unwrap_or(false),
            },
            ("DELETE", ["v1", "sandboxes", id]) => Self::Detach {
                selection: SandboxSelector::Id(parse(id)?),
                release: query.take_flag("release")?.unwrap_or(false),
            },
            (
                _,
                ["health" | "metrics" | "openapi.json"]
                | ["v1", "sandboxes" | "templates"]
                | ["v1", "sandboxes" | "templates", _]
                | [
                    "v1",
                    "sandboxes",
                    _,
                    "kit" | "placement" | "policy" | "subject" | "ttl",
                ],
            ) => {
                return Err(ErrorCode::MethodNotAllowed.with_message(
                    "this path takes another method; GET /openapi.json lists the calls",
                ));
            }
            _ => {
                return Err(ErrorCode::NotFound
                    .with_message("no such call; GET /openapi.json lists the calls"));
            }
        };
        query.finish()?;
        Ok(call)
    }

    /// Whether the call is also served on the metrics listener, which anyone may reach.
    pub fn is_public(&self) -> bool {
        matches!(self, Self::Health | Self::Metrics)
    }
}

/// The parameters that no call has taken yet.
struct Query(Vec<(String, String)>);

impl Query {
    fn parse(uri: &Uri) -> Self {
        let query = uri.query().unwrap_or_default().as_bytes();
        Self(form_urlencoded::parse(query).into_owned().collect())
    }

    fn take_all(&mut self, name: &str) -> Vec<String> {
        let parameters = self.0.extract_if(.., |(key, _)| key == name);
        parameters.map(|(_, value)| value).collect()
    }

    fn take_optional(&mut self, name: &str) -> Result<Option<String>, ApiError> {
        let mut values = self.take_all(name);
        match values.pop() {
            Some(_) if !values.is_empty() => Err(reject_parameter(name, "is given twice")),
            Some(value) if value.is_empty() => Err(reject_parameter(name, "is empty")),
            value => Ok(value),
        }
    }

    fn take_required(&mut self, name: &str) -> Result<String, ApiError> {
        (self.take_optional(name)?).ok_or_else(|| reject_parameter(name, "is required"))
    }

    fn take_parsed<T: FromStr<Err: Display>>(&mut self, name: &str) -> Result<Option<T>, ApiError> {
        let value = self.take_optional(name)?.map(|value| value.parse::<T>());
        (value.transpose()).map_err(|cause| reject_parameter(name, &cause.to_string()))
    }

    fn take_flag(&mut self, name: &str) -> Result<Option<bool>, ApiError> {
        let value = self.take_optional(name)?.map(|value| value.parse());
        (value.transpose()).map_err(|_| reject_parameter(name, "is either true or false"))
    }

    fn take_filter(&mut self) -> Result<SandboxFilter, ApiError> {
        let labels = self.take_all("label").into_iter().map(|label| {
            let pair = label.split_once('=');
            let pair = pair.map(|(key, value)| (key.to_owned(), value.to_owned()));
            pair.ok_or_else(|| reject_parameter("label", "must be KEY=VALUE"))
        });
        Ok(SandboxFilter {
            labels: labels.collect::<Result<_, _>>()?,
            subject: self.take_optional("subject")?,
            state: self.take_parsed("state")?,
            unbound: self.take_flag("unbound")?,
        })
    }

    fn finish(self) -> Result<(), ApiError> {
        match self.0.first() {
            Some((name, _)) => Err(reject_parameter(name, "does not belong to this call")),
            None => Ok(()),
        }
    }
}

fn reject_parameter(parameter: &str, cause: &str) -> ApiError {
    ErrorCode::InvalidRequest.with_message(format!("the parameter {parameter:?} {cause}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_call(line: &str) -> Result<Call, ErrorCode> {
        let (method, uri) = line.split_once(' ').unwrap();
        Call::parse(&method.parse().unwrap(), &uri.parse().unwrap()).map_err(|error| error.code)
    }

    #[test]
    fn subject_is_percent_decoded() {
        assert_eq!(
            parse_call("DELETE /v1/sandboxes?subject=a%2Bb%40example.com&release=true"),
            Ok(Call::Detach {
                selection: SandboxSelector::Subject("a+b@example.com".into()),
                release: true
            })
        );
    }

    #[test]
    fn ambiguous_call_is_rejected() {
        use ErrorCode::{InvalidRequest, MethodNotAllowed, NotFound};
        for (line, code) in [
            ("DELETE /v1/sandboxes", InvalidRequest),
            ("DELETE /v1/sandboxes/", InvalidRequest),
            ("DELETE /v1/sandboxes?subject=", InvalidRequest),
            ("DELETE /v1/sandboxes?subject=a&subject=b", InvalidRequest),
            ("DELETE /v1/sandboxes/a?subject=b", InvalidRequest),
            ("DELETE /v1/sandboxes/a?release=no", InvalidRequest),
            ("PUT /v1/sandboxes/..", InvalidRequest),
            ("PUT /v1/sandboxes/a%2Fb", InvalidRequest),
            ("GET /v1/sandboxes?subject=", InvalidRequest),
            ("GET /v1/sandboxes?state=running", InvalidRequest),
            (
                "GET /v1/sandboxes?state=expired&state=detached",
                InvalidRequest,
            ),
            ("GET /v1/sandboxes?label=team", InvalidRequest),
            ("GET /v1/sandboxes/a/kit?format=zip", InvalidRequest),
            ("DELETE /v1/templates/..", InvalidRequest),
            ("POST /v1/sandboxes", MethodNotAllowed),
            ("GET /v2/sandboxes", NotFound),
            ("OPTIONS *", NotFound),
        ] {
            assert_eq!(parse_call(line), Err(code), "{line}");
        }
    }
}
