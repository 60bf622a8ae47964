//! AWS's APIs, their endpoints, and their actions that return a credential.
//!
//! Much of `amazonaws.com` belongs to customers: buckets, API gateways, load balancers and
//! instances. A host is therefore an endpoint only if it is exactly one that AWS's SDKs derive.

use std::collections::HashMap;
use std::sync::LazyLock;

use crate::base::host::Host;

const SERVICE_TABLE: &str = include_str!("../../../presets/aws/services.txt");
const ACTION_TABLE: &str = include_str!("../../../presets/aws/actions.txt");
const REGION_MARKER: &str = "{region}";
const S3: &str = "s3";
/// Besides `s3.{region}.amazonaws.com`. Each also takes a bucket as its first labels.
const OTHER_S3_HOSTS: [&str; 6] = [
    "s3.amazonaws.com",
    "s3.dualstack.{region}.amazonaws.com",
    "s3-fips.{region}.amazonaws.com",
    "s3-fips.dualstack.{region}.amazonaws.com",
    "s3-accelerate.amazonaws.com",
    "s3-accelerate.dualstack.amazonaws.com",
];
/// The endpoint that older SDKs use for STS in every region, and the region that serves it.
const GLOBAL_STS: (&str, &str) = ("sts.amazonaws.com", "us-east-1");

/// One API, such as `bedrock-runtime`.
#[derive(Debug)]
pub struct AwsApi {
    /// As in `boto3.client`.
    pub name: &'static str,
    /// The service in a signature's scope.
    pub signing_name: &'static str,
    /// As in botocore's models, such as `query` or `rest-json`.
    pub protocol: &'static str,
    /// The region in a signature's scope, if the API has one endpoint for all regions.
    pub global_region: Option<&'static str>,
    pub credential_actions: Vec<CredentialAction>,
    host_templates: Vec<&'static str>,
}

/// An action that returns or sets a credential.
#[derive(Clone, Debug)]
pub struct CredentialAction {
    pub name: &'static str,
    /// Whether the credential is a set of temporary keys, which can become a handle.
    pub is_sealed: bool,
    /// In a REST API, the method and the path. `*` is one segment.
    pub route: Option<(&'static str, &'static str)>,
}

/// What a host name stands for.
pub struct AwsEndpoint<'h> {
    /// Never empty. Some APIs share a host, as `rds` and `neptune` do.
    pub apis: &'static [&'static AwsApi],
    /// `None` for a global endpoint.
    pub region: Option<&'h str>,
    /// The bucket of a virtual-hosted S3 endpoint.
    pub bucket: Option<&'h str>,
}

static APIS: LazyLock<Vec<AwsApi>> = LazyLock::new(|| {
    let mut actions = HashMap::<_, Vec<_>>::new();
    for row in split_rows(ACTION_TABLE) {
        actions.entry(row[0]).or_default().push(CredentialAction {
            name: row[1],
            is_sealed: row[2] == "seal",
            route: row.get(3).copied().zip(row.get(4).copied()),
        });
    }
    let apis = split_rows(SERVICE_TABLE).map(|row| AwsApi {
        name: row[0],
        signing_name: row[1],
        protocol: row[2],
        global_region: Some(row[3]).filter(|region| *region != "-"),
        credential_actions: actions.get(row[1]).cloned().unwrap_or_default(),
        host_templates: row[4..].to_vec(),
    });
    apis.collect()
});

static APIS_BY_HOST: LazyLock<HashMap<String, Vec<&AwsApi>>> = LazyLock::new(|| {
    let mut hosts = HashMap::<_, Vec<_>>::new();
    for api in APIS.iter() {
        for template in api.list_host_variants() {
            hosts.entry(template).or_default().push(api);
        }
    }
    hosts
});

fn split_rows(table: &str) -> impl Iterator<Item = Vec<&str>> {
    let rows = table.lines().filter(|line| !line.starts_with('#'));
    rows.map(|line| line.split_whitespace().collect())
}

/// Returns whether `text` has the form of a region's name, such as `us-gov-west-1`.
pub(super) fn is_region(text: &str) -> bool {
    let is_word = |word: &str| !word.is_empty() && word.bytes().all(|it| it.is_ascii_lowercase());
    text.rsplit_once('-').is_some_and(|(words, number)| {
        words.find('-') == Some(2)
            && words.split('-').all(is_word)
            && matches!(number.as_bytes(), [b'1'..=b'9'])
    })
}

fn is_in_china(region: &str) -> bool {
    region.starts_with("cn-")
}

impl AwsApi {
    /// Returns every API, sorted by name.
    pub fn all() -> &'static [Self] {
        &APIS
    }

    /// Returns the API called `name`.
    pub fn find_by_name(name: &str) -> Option<&'static Self> {
        APIS.iter().find(|api| api.name == name)
    }

    /// Returns whether this is S3.
    pub fn is_s3(&self) -> bool {
        self.name == S3
    }

    /// Returns the hosts that SDKs use by default in `region`.
    pub fn list_hosts(&self, region: &str) -> impl Iterator<Item = String> {
        self.host_templates.iter().map(move |template| {
            let host = template.replace(REGION_MARKER, region);
            match is_in_china(region) && self.global_region.is_none() {
                true => host.replace(".amazonaws.com", ".amazonaws.com.cn"),
                false => host,
            }
        })
    }

    /// Returns the default hosts, and their FIPS and dual-stack forms.
    fn list_host_variants(&self) -> Vec<String> {
        let mut hosts = Vec::from_iter(self.host_templates.iter().map(|it| it.to_string()));
        if self.is_s3() {
            hosts.extend(OTHER_S3_HOSTS.map(str::to_owned));
            return hosts;
        }
        for template in &self.host_templates {
            if let Some(prefix) = template.strip_suffix(".{region}.amazonaws.com") {
                hosts.extend([
                    format!("{prefix}.{REGION_MARKER}.api.aws"),
                    format!("{prefix}-fips.{REGION_MARKER}.api.aws"),
                    format!("{prefix}-fips.{REGION_MARKER}.amazonaws.com"),
                ]);
            }
        }
        hosts
    }
}

impl<'h> AwsEndpoint<'h> {
    /// Returns what `host` stands for, or `None` unless it is an endpoint of an API or of a bucket.
    pub fn identify(host: &'h Host) -> Option<Self> {
        let host = host.as_str();
        let domains = [".amazonaws.com", ".api.aws", ".amazonaws.com.cn"];
        if !domains.iter().any(|domain| host.ends_with(domain)) {
            return None;
        }
        Self::identify_api_host(host).or_else(|| {
            let (bucket, _) = host.rsplit_once(".s3")?;
            let endpoint = Self::identify_api_host(&host[bucket.len() + 1..])?;
            let bucket = Some(bucket);
            endpoint.apis[0]
                .is_s3()
                .then_some(Self { bucket, ..endpoint })
        })
    }

    fn identify_api_host(host: &'h str) -> Option<Self> {
        let create = |template: &str, region| {
            Some(Self {
                apis: APIS_BY_HOST.get(template)?,
                region,
                bucket: None,
            })
        };
        if host == GLOBAL_STS.0 {
            return create("sts.{region}.amazonaws.com", Some(GLOBAL_STS.1));
        }
        create(host, None).or_else(|| {
            let region = host.rsplit('.').find(|label| is_region(label))?;
            let host = match is_in_china(region) {
                true => host.strip_suffix(".cn")?,
                false => host,
            };
            create(&host.replacen(region, REGION_MARKER, 1), Some(region))
        })
    }
}
