//! Recognizes an internal stage by its location, and derives the prefixes that cover all internal
//! stages of its account. Drivers create a temporary stage with a new id on each run, so the
//! stage's own prefix would work only once.
//!
//! | Cloud | Location | The account's part |
//! |---|---|---|
//! | S3 | `sfc-…-stage/PREFIX/stages/ID/` | `PREFIX`; accounts share the bucket |
//! | GCS | `gcp…-stage/[PREFIX/]stages/ID/` | The bucket, or `PREFIX` if there is one |
//! | Azure | The container `stageszzID` | The storage account, `…sfc…` |

use super::stage::StageInfo;
use crate::base::host::is_name_byte;
use crate::policy::StagePrefix;

/// The directories of named, user and table stages.
const STAGE_KINDS: [&str; 3] = ["stages", "users", "tables"];
const AZURE_DOMAINS: [&str; 3] = [
    "blob.core.windows.net",
    "blob.core.usgovcloudapi.net",
    "blob.core.chinacloudapi.cn",
];

/// Returns the account's prefix on each host that a driver may choose for `stage`, or `None`
/// unless `stage` has the location of an internal stage.
pub(super) fn list_account_prefixes(stage: &StageInfo) -> Option<Vec<StagePrefix>> {
    let segments: Vec<_> = stage.location.as_deref()?.split('/').collect();
    let region = stage.region.as_deref().filter(|region| is_name(region));
    let region = region.map(str::to_ascii_lowercase);
    let custom_host = stage.end_point.as_deref().filter(|host| !host.is_empty());
    let custom_host = custom_host.map(|host| host.trim_start_matches("https://"));
    if custom_host.is_some_and(|host| !host.split('.').all(is_name)) {
        return None;
    }
    let urls = match stage.location_type.as_deref()? {
        "S3" => list_s3_urls(&segments, region.as_deref(), custom_host),
        "GCS" => list_gcs_urls(&segments, region.as_deref(), custom_host),
        "AZURE" => list_azure_urls(&segments, stage.storage_account.as_deref()?, custom_host),
        _ => None,
    };
    urls?.iter().map(|url| url.parse().ok()).collect()
}

fn list_s3_urls(
    segments: &[&str],
    region: Option<&str>,
    custom_host: Option<&str>,
) -> Option<Vec<String>> {
    let [bucket, prefix, kind, _, ..] = segments else {
        return None;
    };
    if !is_stage_bucket(bucket, &["sfc-"]) || !is_name(prefix) || !STAGE_KINDS.contains(kind) {
        return None;
    }
    let hosts = match (custom_host, region) {
        (Some(host), _) => {
            let domain = host.strip_suffix(".cn").unwrap_or(host);
            let is_s3 = (domain.starts_with("s3.") || domain.starts_with("s3-"))
                && domain.ends_with(".amazonaws.com");
            vec![is_s3.then(|| host.to_owned())?]
        }
        (None, Some(region)) if region.starts_with("cn-") => {
            vec![format!("s3.{region}.amazonaws.com.cn")]
        }
        (None, Some(region)) => vec![
            "s3.amazonaws.com".to_owned(),
            format!("s3.{region}.amazonaws.com"),
        ],
        (None, None) => vec!["s3.amazonaws.com".to_owned()],
    };
    let format_url = |host| format!("https://{bucket}.{host}/{prefix}/");
    Some(hosts.iter().map(format_url).collect())
}

fn list_gcs_urls(
    segments: &[&str],
    region: Option<&str>,
    custom_host: Option<&str>,
) -> Option<Vec<String>> {
    let (bucket, directory) = match segments {
        [bucket, kind, _, ..] if STAGE_KINDS.contains(kind) => (bucket, String::new()),
        [bucket, prefix, kind, _, ..] if is_name(prefix) && STAGE_KINDS.contains(kind) => {
            (bucket, format!("{prefix}/"))
        }
        _ => return None,
    };
    let is_gcs = |host: &str| host.starts_with("storage") && host.ends_with(".googleapis.com");
    if !is_stage_bucket(bucket, &["gcp", "sfc-"]) || !custom_host.is_none_or(is_gcs) {
        return None;
    }
    let host = custom_host.unwrap_or("storage.googleapis.com");
    let mut urls = vec![
        format!("https://{host}/{bucket}/{directory}"),
        format!("https://{bucket}.storage.googleapis.com/{directory}"),
    ];
    let region = region.filter(|_| custom_host.is_none());
    urls.extend(
        region.map(|region| {
            format!("https://storage.{region}.rep.googleapis.com/{bucket}/{directory}")
        }),
    );
    Some(urls)
}

fn list_azure_urls(
    segments: &[&str],
    storage_account: &str,
    custom_host: Option<&str>,
) -> Option<Vec<String>> {
    let (container, domain) = (segments.first()?, custom_host.unwrap_or(AZURE_DOMAINS[0]));
    let is_internal = is_name(storage_account)
        && storage_account.contains("sfc")
        && AZURE_DOMAINS.contains(&domain)
        && STAGE_KINDS.iter().any(|kind| container.starts_with(kind));
    is_internal.then(|| vec![format!("https://{storage_account}.{domain}/")])
}

fn is_stage_bucket(bucket: &str, prefixes: &[&str]) -> bool {
    is_name(bucket)
        && bucket.ends_with("-stage")
        && prefixes.iter().any(|prefix| bucket.starts_with(prefix))
}

fn is_name(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(is_name_byte)
}
