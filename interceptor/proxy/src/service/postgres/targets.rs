//! The server, user and database of each PostgreSQL service, in the supervisor. They are set when
//! a policy is installed, so a later token can't redirect the sandbox.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

use crate::policy::{Policy, PostgresTarget, Service, ServiceKind};

/// By service name. This is also the stored form, and it holds no secret.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct PostgresTargets(BTreeMap<Arc<str>, PostgresTarget>);

impl PostgresTargets {
    /// Returns the targets of the PostgreSQL services among `services`, each of which is paired with
    /// its token. Fails if a token is invalid, or if a client could not tell two services apart.
    pub fn from_tokens<'a>(services: impl Iterator<Item = (&'a Service, &'a str)>) -> Result<Self> {
        let mut targets = Self::default();
        for (Service { name, kind, .. }, token) in services {
            let ServiceKind::Postgres(settings) = kind else {
                continue;
            };
            let credential = settings.parse_token(token);
            let credential =
                credential.with_context(|| format!("no login for the service {name}"))?;
            let mut target = credential.target;
            target.version = RandomState::new().hash_one(());
            if let Some((other, _)) = targets.iter().find(|(_, it)| it.is_same_login(&target)) {
                bail!("the services {other} and {name} have the same server, user and database");
            }
            targets.0.insert(name.clone(), target);
        }
        Ok(targets)
    }

    /// Keeps the targets that `policy` permits. A service with none, whose token has not been read,
    /// gets the one that its keys name.
    pub(in crate::service) fn configure(&mut self, policy: &Policy) {
        let mut earlier = std::mem::take(&mut self.0);
        for service in &policy.services {
            if let ServiceKind::Postgres(settings) = &service.kind
                && let Some(target) = (earlier.remove(&service.name))
                    .filter(|target| settings.permits(target))
                    .or_else(|| settings.to_target())
            {
                self.0.insert(service.name.clone(), target);
            }
        }
    }

    /// Returns the target of the service `name`.
    pub fn get(&self, name: &str) -> Option<&PostgresTarget> {
        self.0.get(name)
    }

    /// Returns the name and the target of each service.
    pub fn iter(&self) -> impl Iterator<Item = (&Arc<str>, &PostgresTarget)> {
        self.0.iter()
    }

    /// Returns whether there is no target.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
