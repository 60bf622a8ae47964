//! Authorizes requests to cloud storage: result URLs that Snowflake issued, and listed stages.

use http::Method;
use http::header::{AUTHORIZATION, TRANSFER_ENCODING};
use http::request::Parts;

use super::account::Snowflake;
use super::internal_stage;
use super::stage::StageInfo;
use crate::authz::{BodyHandling, BodyLimit, Permit, Scope, query};
use crate::base::host::Endpoint;
use crate::base::origin::Origin;
use crate::base::refusal::{Reason, Refusal};
use crate::policy::StagePrefix;
use crate::service::allowed_hosts;
use crate::service::context::StorageAccess;

impl Snowflake {
    /// Returns the decision on `head`, or `None` if the account has no storage at `endpoint`.
    pub fn authorize_storage(&self, endpoint: &Endpoint, head: &Parts) -> Option<StorageAccess> {
        if !self.has_storage(|known| known == endpoint) {
            return None;
        }
        let (path, path_and_query) = (head.uri.path(), query::get_path_and_query(&head.uri));
        let permit =
            if self.is_listed_stage(endpoint, path) {
                let mut permit = Permit::new(endpoint.clone(), Scope::Storage(self.context.index));
                permit.body = BodyHandling::StreamUndecoded;
                Ok(permit)
            } else if head.method == Method::GET
                && (self.replica.result_urls.read()).contains(endpoint, path_and_query)
            {
                authorize_result_download(endpoint, head)
            } else {
                let directory = path.rsplit_once('/').map_or("", |(directory, _)| directory);
                // No line is suggested: the sandbox chose this path, and a stage allows uploads.
                return Some(StorageAccess::Unlisted(Reason::RouteNotAllowed.with_message(format!(
                "https://{endpoint}{directory}/ is neither among this sandbox's stages nor a \
                 result of its own queries. For a result, run the query again. For a stage, run \
                 its PUT or GET, whose refusal names the prefix to list"
            ))));
            };
        Some(StorageAccess::Listed(Box::new(permit)))
    }

    /// Refuses a `stage` that the driver couldn't reach, while the driver can still display the
    /// cause. It permits nothing: each request to storage is authorized separately.
    pub(super) fn check_stage(&self, stage: &StageInfo) -> Result<(), Refusal> {
        let locations = stage.list_locations();
        let is_reachable = locations.iter().any(|(endpoint, url)| {
            let origin = Origin::tls(endpoint.host.clone(), endpoint.port);
            let directory = format!("{}/", url.path().trim_end_matches('/'));
            allowed_hosts::find_entry(&self.context.policy.allow, &origin).is_some()
                || self.is_listed_stage(endpoint, &directory)
        });
        let Some((endpoint, url)) = locations.first().filter(|_| !is_reachable) else {
            return Ok(());
        };
        let cause = format!(
            "https://{endpoint}{} is neither among this sandbox's stages nor a result of its own \
             queries",
            url.path()
        );
        let prefixes = internal_stage::list_account_prefixes(stage);
        let Some(prefixes) = prefixes.filter(|it| !self.lists_other_account(it)) else {
            return Err(Reason::RouteNotAllowed.with_message(format!(
                "{cause}. It is not recognized as an internal stage of this account"
            )));
        };
        let (name, urls) = (&self.context.name, prefixes.iter().map(ToString::to_string));
        let remedy = format!("[service.{name}] stages = {:?}", Vec::from_iter(urls));
        Err((Reason::RouteNotAllowed.with_message(cause)).with_remedy(remedy))
    }

    /// Returns whether a listed stage is on a host of `prefixes`, and under none of them. An
    /// account has one prefix in a shared bucket, so `prefixes` are then another account's.
    fn lists_other_account(&self, prefixes: &[StagePrefix]) -> bool {
        self.binding.stages.iter().any(|listed| {
            (prefixes.iter()).any(|prefix| prefix.endpoint() == listed.endpoint())
                && !prefixes.iter().any(|prefix| prefix.contains(listed))
        })
    }

    fn is_listed_stage(&self, endpoint: &Endpoint, path: &str) -> bool {
        (self.binding.stages.iter()).any(|stage| stage.matches(endpoint, path))
    }
}

fn authorize_result_download(endpoint: &Endpoint, head: &Parts) -> Result<Permit, Refusal> {
    if head.headers.contains_key(AUTHORIZATION) || head.headers.contains_key(TRANSFER_ENCODING) {
        return Err(Reason::RouteNotAllowed
            .with_message("a result is fetched with no credential and no body"));
    }
    let mut permit = Permit::new(endpoint.clone(), Scope::Public);
    permit.body = BodyHandling::Buffer(BodyLimit::EMPTY);
    Ok(permit)
}
