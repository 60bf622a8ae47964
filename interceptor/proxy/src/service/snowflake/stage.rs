//! The `stageInfo` in the response to a PUT or GET, and the URLs that drivers derive from it.

use http::Uri;

use crate::base::host::Endpoint;

/// The location of a stage.
#[derive(Default)]
pub(super) struct StageInfo {
    pub location_type: Option<String>,
    pub location: Option<String>,
    pub region: Option<String>,
    pub end_point: Option<String>,
    pub storage_account: Option<String>,
    pub presigned_url: Option<String>,
}

/// Returns `text` as an HTTPS URL, with its endpoint.
pub(super) fn parse_https_url(text: &str) -> Option<(Endpoint, Uri)> {
    let url = text.parse::<Uri>().ok();
    let url = url.filter(|url| url.scheme_str() == Some("https"))?;
    Some((url.authority()?.as_str().parse().ok()?, url))
}

impl StageInfo {
    /// Returns the URLs that drivers may use for this stage, the most common first.
    pub fn list_locations(&self) -> Vec<(Endpoint, Uri)> {
        // `url` percent-encodes the path, as drivers do.
        let parse = |text: &String| parse_https_url(url::Url::parse(text).ok()?.as_str());
        self.format_urls().iter().filter_map(parse).collect()
    }

    fn format_urls(&self) -> Vec<String> {
        let get_nonempty = |field: &Option<String>| field.clone().filter(|text| !text.is_empty());
        let location = self.location.as_deref().unwrap_or_default();
        let (bucket, directory) = location.split_once('/').unwrap_or((location, ""));
        let region = self
            .region
            .as_deref()
            .unwrap_or_default()
            .to_ascii_lowercase();
        let custom_host = get_nonempty(&self.end_point);
        let custom_host = custom_host.map(|host| host.trim_start_matches("https://").to_owned());
        let format_virtual_hosted = |host: &str| format!("https://{bucket}.{host}/{directory}");
        let format_path_style = |host: &str| format!("https://{host}/{location}");
        let mut urls = Vec::from_iter(get_nonempty(&self.presigned_url));
        match self.location_type.as_deref() {
            Some("AZURE") => {
                let account = self.storage_account.as_deref().unwrap_or_default();
                let domain = custom_host.as_deref().unwrap_or("blob.core.windows.net");
                urls.push(format_path_style(&format!("{account}.{domain}")));
            }
            Some("GCS") => {
                let default_hosts = [
                    "storage.googleapis.com".to_owned(),
                    format!("storage.{region}.rep.googleapis.com"),
                ];
                for host in custom_host.into_iter().chain(default_hosts) {
                    urls.extend([format_path_style(&host), format_virtual_hosted(&host)]);
                }
            }
            Some("S3") => {
                let default_hosts = [
                    "s3.amazonaws.com".to_owned(),
                    format!("s3.{region}.amazonaws.com"),
                    format!("s3.{region}.amazonaws.com.cn"),
                ];
                for host in custom_host.into_iter().chain(default_hosts) {
                    urls.extend([format_virtual_hosted(&host), format_path_style(&host)]);
                }
            }
            _ => {}
        }
        urls
    }
}
