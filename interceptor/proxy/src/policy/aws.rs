//! The settings of an AWS service, and their validation.

use secrecy::ExposeSecret;
use zeroize::Zeroizing;

use super::aws_catalog::{AwsApi, is_region};
use super::error::PolicyError;
use super::text::NonEmptyString;
use super::token::{TokenSource, read_env_token};
use crate::base::aws_keys::KEY_VARIABLES;
use crate::base::host::{Endpoint, HTTPS_PORT};
use crate::base::value::find_most_similar;

pub(super) const AWS: &str = "aws";
/// The value of `env`, or of `key` in a `dotenv` source, that selects AWS's usual variables.
pub const AWS_SECRET_VARIABLE: &str = KEY_VARIABLES[1];

/// The settings of one AWS identity.
#[derive(Clone, Debug)]
pub struct AwsSettings {
    /// The role that is assumed for each sandbox.
    pub role_arn: Option<String>,
    /// Never empty. The first is the kit's default.
    pub regions: Vec<String>,
    /// Never empty.
    pub apis: Vec<&'static AwsApi>,
    /// Empty unless `apis` has S3.
    pub buckets: Vec<String>,
}

/// The AWS keys of a service's table, as written.
pub(super) struct AwsTable<'t> {
    pub role_arn: Option<&'t NonEmptyString>,
    pub regions: &'t [NonEmptyString],
    pub services: &'t [NonEmptyString],
    pub buckets: &'t [NonEmptyString],
}

impl AwsTable<'_> {
    /// Every key that the table of an AWS service may have.
    pub const ACCEPTED_KEYS: [&'static str; 10] = [
        "buckets",
        "env",
        "placeholder",
        "placeholder_prefix",
        "preset",
        "regions",
        "requests_per_minute",
        "role_arn",
        "services",
        "token",
    ];

    /// Validates the keys, for a service whose keys come from `token`.
    pub fn build(&self, token: &TokenSource) -> Result<AwsSettings, PolicyError> {
        validate_source(token).map_err(|message| PolicyError::at_key("token", message))?;
        let regions = parse_list("regions", self.regions, |region| match is_region(region) {
            true => Ok(region.to_owned()),
            false => Err("expected a region, such as us-west-2".to_owned()),
        })?;
        let apis = parse_list("services", self.services, parse_api)?;
        let buckets = parse_list("buckets", self.buckets, |text| {
            let bucket = text
                .strip_prefix("s3://")
                .unwrap_or(text)
                .trim_end_matches('/');
            let message = "expected the name of a general purpose bucket, with no path or wildcard";
            is_bucket_name(bucket)
                .then(|| bucket.to_owned())
                .ok_or(message.to_owned())
        })?;
        let has_s3 = apis.iter().any(|api| api.is_s3());
        let errors = [
            (
                regions.is_empty(),
                "`regions` is missing; add regions = [\"us-west-2\"]",
            ),
            (
                apis.is_empty(),
                "`services` is missing; add services = [\"s3\", \"sts\"]",
            ),
            (
                has_s3 && buckets.is_empty(),
                "`buckets` is missing; add buckets = [\"my-bucket\"]",
            ),
            (
                !has_s3 && !buckets.is_empty(),
                "`buckets` needs \"s3\" in `services`",
            ),
        ];
        if let Some((_, message)) = errors.into_iter().find(|(is_error, _)| *is_error) {
            return Err(PolicyError::new(message));
        }
        let role_arn = self.role_arn.map(NonEmptyString::to_string);
        if role_arn.as_deref().is_some_and(|arn| !is_role_arn(arn)) {
            let message = "expected a role's ARN, such as arn:aws:iam::111122223333:role/sandbox";
            return Err(PolicyError::at_key("role_arn", message));
        }
        Ok(AwsSettings {
            role_arn,
            regions,
            apis,
            buckets,
        })
    }
}

impl AwsSettings {
    /// Returns the endpoints that SDKs use by default.
    pub fn list_endpoints(&self) -> Vec<Endpoint> {
        let mut hosts = Vec::new();
        for api in &self.apis {
            let api_hosts = self
                .regions
                .iter()
                .flat_map(|region| api.list_hosts(region));
            for host in api_hosts.chain(api.is_s3().then(|| "s3.amazonaws.com".to_owned())) {
                let buckets = self.buckets.iter().filter(|_| api.is_s3());
                hosts.extend(buckets.map(|bucket| format!("{bucket}.{host}")));
                hosts.push(host);
            }
        }
        hosts.sort();
        hosts.dedup();
        let hosts = hosts.iter().filter_map(|host| host.parse().ok());
        hosts
            .map(|host| Endpoint {
                host,
                port: HTTPS_PORT,
            })
            .collect()
    }

    /// Describes the destinations, for a person.
    pub fn describe_destinations(&self) -> String {
        let apis = self.apis.iter().map(|api| match api.is_s3() {
            true => format!("s3 ({})", self.buckets.join(", ")),
            false => api.name.to_owned(),
        });
        let (apis, regions) = (Vec::from_iter(apis).join(", "), self.regions.join(", "));
        let role = (self.role_arn.as_ref()).map_or(String::new(), |arn| format!(" as {arn}"));
        format!("AWS {apis} in {regions}{role}")
    }
}

fn parse_list<T>(
    key: &str,
    items: &[NonEmptyString],
    parse: impl Fn(&str) -> Result<T, String>,
) -> Result<Vec<T>, PolicyError> {
    let results = items.iter().enumerate().map(|(index, item)| {
        parse(&item.0).map_err(|message| PolicyError::new(message).prepend_item(key, index))
    });
    results.collect()
}

fn parse_api(name: &str) -> Result<&'static AwsApi, String> {
    AwsApi::find_by_name(&name.to_ascii_lowercase()).ok_or_else(|| {
        let names = Vec::from_iter(AwsApi::all().iter().map(|api| api.name));
        match find_most_similar(name, &names) {
            Some(similar) => format!("unknown AWS service; did you mean `{similar}`?"),
            None => "unknown AWS service; use its name in `boto3.client`, such as sqs".to_owned(),
        }
    })
}

fn validate_source(token: &TokenSource) -> Result<(), &'static str> {
    match token {
        TokenSource::OAuth(_) | TokenSource::Minting(_) => Err(
            "this source returns no AWS keys; use `file`, `dotenv`, `env`, `command` or `broker`",
        ),
        TokenSource::Env(name) | TokenSource::Dotenv { key: name, .. }
            if name != AWS_SECRET_VARIABLE && KEY_VARIABLES.contains(&name.as_str()) =>
        {
            Err("name AWS_SECRET_ACCESS_KEY; the key ID and the session token are read with it")
        }
        _ => Ok(()),
    }
}

/// Returns whether `name` is valid for a general purpose bucket. The suffixes belong to directory
/// buckets and to aliases of access points, which can stand for any bucket.
pub fn is_bucket_name(name: &str) -> bool {
    let is_label = |label: &str| {
        let is_valid = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-');
        !label.is_empty() && label.bytes().all(is_valid)
    };
    (3..=63).contains(&name.len())
        && name.split('.').all(is_label)
        && !["--x-s3", "--xa-s3", "--ol-s3", "-s3alias", ".mrap"]
            .iter()
            .any(|it| name.ends_with(it))
}

fn is_role_arn(arn: &str) -> bool {
    matches!(
        Vec::from_iter(arn.split(':'))[..],
        ["arn", _, "iam", "", account, role]
            if account.len() == 12 && role.strip_prefix("role/").is_some_and(|it| !it.is_empty())
    )
}

/// Returns the AWS keys that the source `env = name` stands for, in a form that a file could have.
pub fn read_env_keys(name: &str) -> anyhow::Result<Zeroizing<String>> {
    let value = read_env_token(name)?;
    if name != AWS_SECRET_VARIABLE {
        return Ok(value.expose_secret().to_owned().into());
    }
    let keys = serde_json::json!({
        "AccessKeyId": read_env_token(KEY_VARIABLES[0])?.expose_secret(),
        "SecretAccessKey": value.expose_secret(),
        "SessionToken": std::env::var(KEY_VARIABLES[2]).ok(),
    });
    Ok(keys.to_string().into())
}
