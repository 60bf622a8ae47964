//! Each service's `requests_per_minute`.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use crate::base::rate_limiter::RateLimiter;
use crate::base::refusal::{Reason, Refusal, Retry};
use crate::policy::Service;

/// The request budgets of one sandbox, under one version of its policy.
#[derive(Clone, Default)]
pub(super) struct RequestRates {
    /// In the order of the policy's services.
    limits: Vec<Option<(Arc<str>, NonZeroU32)>>,
    /// By service name. It keeps those of earlier versions, so that no update refills a budget.
    limiters: BTreeMap<Arc<str>, Arc<RateLimiter>>,
}

impl RequestRates {
    /// Returns the budgets of `services`, which continue those of `earlier`.
    pub fn new(services: &[Service], earlier: Option<&Self>) -> Self {
        let get_limit = |it: &Service| Some((it.name.clone(), it.requests_per_minute?));
        let limits: Vec<_> = services.iter().map(get_limit).collect();
        let mut limiters = earlier.map_or_else(BTreeMap::new, |it| it.limiters.clone());
        for (name, limit) in limits.iter().flatten() {
            let create = || {
                Arc::new(RateLimiter::with_period(
                    limit.get(),
                    Duration::from_mins(1),
                ))
            };
            (limiters.entry(name.clone()).or_insert_with(create)).set_rate(limit.get());
        }
        Self { limits, limiters }
    }

    /// Counts a request to the service at `service_index`, or fails if its budget is used up.
    pub fn count_request(&self, service_index: usize) -> Result<(), Refusal> {
        let Some(Some((name, limit))) = self.limits.get(service_index) else {
            return Ok(());
        };
        self.limiters[name].acquire_or_get_delay().map_err(|delay| {
            let seconds = delay.as_secs_f64().ceil() as u32;
            let message = format!(
                "the sandbox has exceeded requests_per_minute = {limit} for the service {name}; \
                 retry after {seconds} s"
            );
            (Reason::LimitExceeded.with_message(message)).with_retry(Retry::AfterSeconds(seconds))
        })
    }
}
