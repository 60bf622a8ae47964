//! The sessions and result URLs of one sandbox's accounts, in the supervisor.
//!
//! Invariant: until Snowflake confirms that a session is closed, it is in exactly one account's
//! list or in the logout queue.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::binding::{Binding, BrokerMetadata};
use super::logout::LogoutRoute;
use super::logout_queue::{LogoutQueue, PendingLogout};
use super::messages::{Change, Event, ReplicaUpdate};
use super::result_urls::{ResultUrls, SavedResultUrls};
use super::session::{Session, SessionList};
use super::session_scope::SessionScope;
use crate::dial::Dialer;
use crate::policy::{Account, Policy, ServiceKind, TokenKind};
use crate::service::handle_epochs::generate_epoch;

/// The service whose state is at the top level of a record, where record version 1 has it.
const DEFAULT_SERVICE: &str = "snowflake";
/// How many ended epochs are kept for logins that were in flight when they ended.
const MAX_ENDED_EPOCHS: usize = 8;

/// Whose sessions a login opens under one policy, and where their logouts go.
#[derive(Clone, Serialize, Deserialize)]
struct SessionOwner {
    scope: SessionScope,
    route: LogoutRoute,
}

/// The stored form of [`AccountState`].
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
struct SavedAccount {
    #[serde(rename = "granted")]
    metadata: BrokerMetadata,
    epoch: u64,
    sessions: SessionList,
    session_owner: Option<SessionOwner>,
    results: SavedResultUrls,
}

/// The stored form of [`Store`].
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct SavedStore {
    #[serde(flatten)]
    default_account: Box<SavedAccount>,
    #[serde(default)]
    other_accounts: BTreeMap<Arc<str>, Box<SavedAccount>>,
    #[serde(default)]
    pending_logouts: Vec<PendingLogout>,
}

#[derive(Default)]
struct AccountState {
    metadata: BrokerMetadata,
    epoch: u64,
    sessions: SessionList,
    owner: Option<SessionOwner>,
    result_urls: ResultUrls,
    /// `None` until [`Store::configure`].
    settings: Option<AccountSettings>,
}

struct AccountSettings {
    binding: Binding,
    dialer: Arc<Dialer>,
    max_sessions: usize,
}

/// By service name. Boxed, because a node of the map has room for eleven values.
type Accounts = BTreeMap<Arc<str>, Box<AccountState>>;

/// The issued state of a sandbox's Snowflake services.
pub(crate) struct Store {
    accounts: Accounts,
    ended_epochs: VecDeque<(u64, LogoutRoute)>,
    logouts: Arc<LogoutQueue>,
    /// The value that [`Self::take_queue_updates`] last reported.
    was_queue_full: bool,
}

impl SessionOwner {
    /// Returns `None` unless `policy` has a Snowflake service `name` whose account is known.
    fn find(policy: &Policy, name: &str, metadata: &BrokerMetadata) -> Option<Self> {
        let service = policy.services.iter().find(|it| *it.name == *name)?;
        let ServiceKind::Snowflake(settings) = &service.kind else {
            return None;
        };
        let account = Binding::new(settings, metadata, 0).account?;
        Some(Self {
            route: LogoutRoute::new(&account, &policy.upstream),
            scope: SessionScope::new(account, settings, &service.token),
        })
    }
}

impl SavedStore {
    /// Returns a logout for each session, open or pending. `policy` is the stored policy.
    pub fn into_logouts(self, policy: &Policy) -> Vec<PendingLogout> {
        let (accounts, mut logouts) = self.restore_accounts(policy);
        for mut account in accounts.into_values() {
            logouts.extend(account.take_logouts());
        }
        logouts
    }

    fn restore_accounts(mut self, policy: &Policy) -> (Accounts, Vec<PendingLogout>) {
        (self.other_accounts).insert(DEFAULT_SERVICE.into(), self.default_account);
        let accounts = self.other_accounts.into_iter().map(|(name, saved)| {
            let find_owner = || SessionOwner::find(policy, &name, &saved.metadata);
            let mut account = AccountState {
                // A crash during an update stores the new policy with the previous one's sessions,
                // so the policy applies only to a record that has no owner.
                owner: saved.session_owner.or_else(find_owner),
                metadata: saved.metadata,
                epoch: saved.epoch,
                sessions: saved.sessions,
                ..AccountState::default()
            };
            account.result_urls.extend(&saved.results);
            (name, Box::new(account))
        });
        (accounts.collect(), self.pending_logouts)
    }
}

impl AccountState {
    fn take_logouts(&mut self) -> Vec<PendingLogout> {
        let sessions = self.sessions.take_all().into_iter();
        let logouts = sessions.filter_map(|session| self.create_logout(session));
        logouts.collect()
    }

    fn create_logout(&self, session: Session) -> Option<PendingLogout> {
        Some(PendingLogout::new(
            session,
            self.owner.as_ref()?.route.clone(),
        ))
    }

    fn get_dialer(&self) -> Option<Arc<Dialer>> {
        Some(self.settings.as_ref()?.dialer.clone())
    }

    /// Ends the sessions and result URLs, and begins a new epoch.
    fn end_epoch(&mut self, logouts: &Arc<LogoutQueue>, ended: &mut VecDeque<(u64, LogoutRoute)>) {
        for logout in self.take_logouts() {
            logouts.push(logout, self.get_dialer());
        }
        if let Some(owner) = &self.owner {
            ended.truncate(MAX_ENDED_EPOCHS - 1);
            ended.push_front((self.epoch, owner.route.clone()));
        }
        self.result_urls = ResultUrls::default();
        self.epoch = generate_epoch();
    }
}

impl Store {
    pub fn new(logouts: Arc<LogoutQueue>, saved: Option<SavedStore>, policy: &Policy) -> Self {
        let restored = saved.map(|saved| saved.restore_accounts(policy));
        let (mut accounts, pending_logouts) = restored.unwrap_or_default();
        for account in accounts.values_mut() {
            account.sessions = account.sessions.decrypt(logouts.token_cipher());
        }
        logouts.restore(pending_logouts);
        Self {
            accounts,
            ended_epochs: VecDeque::new(),
            was_queue_full: logouts.is_full(),
            logouts,
        }
    }

    pub fn reset_metadata(&mut self, name: &Arc<str>, metadata: BrokerMetadata) {
        self.accounts.entry(name.clone()).or_default().metadata = metadata;
    }

    /// The account stays bound: a token for another is refused, not followed.
    pub fn update_metadata(&mut self, name: &str, metadata: &BrokerMetadata) -> bool {
        let is_mismatch = self.is_account_mismatch(name, metadata);
        let Some(account) = self.accounts.get_mut(name).filter(|_| !is_mismatch) else {
            return false;
        };
        let mut metadata = metadata.clone();
        metadata.account = metadata.account.or(account.metadata.account.clone());
        std::mem::replace(&mut account.metadata, metadata) != account.metadata
    }

    pub fn is_account_mismatch(&self, name: &str, metadata: &BrokerMetadata) -> bool {
        let owner = self.accounts.get(name).and_then(|it| it.owner.as_ref());
        (owner.zip(metadata.account.as_ref()))
            .is_some_and(|(owner, account)| owner.route.account != *account)
    }

    pub fn configure(
        &mut self,
        policy: &Policy,
        dialer: &Arc<Dialer>,
        is_revoked: impl Fn(usize) -> bool,
    ) {
        let mut unlisted_accounts = std::mem::take(&mut self.accounts);
        for (index, service) in policy.services.iter().enumerate() {
            let ServiceKind::Snowflake(settings) = &service.kind else {
                continue;
            };
            let mut account = unlisted_accounts.remove(&service.name).unwrap_or_default();
            let owner = SessionOwner::find(policy, &service.name, &account.metadata);
            let keeps_sessions = (owner.as_ref().zip(account.owner.as_ref()))
                .is_some_and(|(new, old)| new.scope.keeps_sessions_of(&old.scope));
            if !keeps_sessions || is_revoked(index) {
                account.end_epoch(&self.logouts, &mut self.ended_epochs);
            }
            if let Some(owner) = &owner {
                self.logouts.set_route(&owner.route, dialer);
            }
            account.owner = owner;
            account.settings = Some(AccountSettings {
                binding: Binding::new(settings, &account.metadata, 0),
                dialer: dialer.clone(),
                max_sessions: policy.limits.sessions,
            });
            self.accounts.insert(service.name.clone(), account);
        }
        for account in unlisted_accounts.values_mut() {
            account.end_epoch(&self.logouts, &mut self.ended_epochs);
        }
    }

    pub fn end_sessions(&mut self) {
        for account in self.accounts.values_mut() {
            account.end_epoch(&self.logouts, &mut self.ended_epochs);
        }
    }

    pub fn apply_event(&mut self, name: &str, event: Event) -> Option<ReplicaUpdate> {
        let Some(account) = (self.accounts.get_mut(name)).filter(|it| it.epoch == event.epoch)
        else {
            self.close_stale_session(event);
            return None;
        };
        let mut update = ReplicaUpdate::default();
        let (mut replaced, mut to_close) = (None, None);
        match event.change {
            Change::Login {
                session,
                used_tokens,
            } => {
                update.added_tokens.extend(session.list_tokens().cloned());
                account.sessions.mark_used(&used_tokens);
                let max_sessions = account.settings.as_ref()?.max_sessions;
                to_close = account.sessions.insert(session, max_sessions);
            }
            Change::Renewal {
                presented_token,
                new_tokens,
            } => match account.sessions.remove(&presented_token) {
                Some(mut session) => {
                    replaced = Some(session.clone());
                    session.add_tokens(new_tokens);
                    update.added_tokens.extend(session.list_tokens().cloned());
                    account.sessions.insert(session, usize::MAX);
                }
                // The session ended while the renewal was in flight, so its logout has old tokens.
                None => to_close = Some(new_tokens),
            },
            Change::Logout { token } => replaced = account.sessions.remove(&token),
            Change::ResultUrls(urls) => {
                account.result_urls.extend(&urls);
                update.added_urls = urls;
            }
        }
        let old_tokens = replaced
            .iter()
            .chain(&to_close)
            .flat_map(Session::list_tokens);
        let is_removed = |token: &&String| !account.sessions.list_tokens().any(|it| it == *token);
        update.removed_tokens = old_tokens.filter(is_removed).cloned().collect();
        if let Some(logout) = to_close.and_then(|session| account.create_logout(session)) {
            self.logouts.push(logout, account.get_dialer());
        }
        update.is_logout_queue_full = self.was_queue_full;
        Some(update)
    }

    /// Closes the session of a login or a renewal that was in flight when its epoch ended.
    fn close_stale_session(&self, event: Event) {
        let route = (self.ended_epochs.iter()).find(|(epoch, _)| *epoch == event.epoch);
        if let Some((_, route)) = route
            && let Change::Login { session, .. }
            | Change::Renewal {
                new_tokens: session,
                ..
            } = event.change
        {
            (self.logouts).push(PendingLogout::new(session, route.clone()), None);
        }
    }

    pub fn take_queue_updates(&mut self) -> Vec<(Arc<str>, ReplicaUpdate)> {
        let is_full = self.logouts.is_full();
        let has_changed = std::mem::replace(&mut self.was_queue_full, is_full) != is_full;
        let create_update = || ReplicaUpdate {
            is_logout_queue_full: is_full,
            ..ReplicaUpdate::default()
        };
        let names = self.accounts.keys().filter(|_| has_changed);
        names.map(|name| (name.clone(), create_update())).collect()
    }

    pub fn export_bindings(&self) -> impl Iterator<Item = (Arc<str>, Binding, ReplicaUpdate)> {
        self.accounts.iter().filter_map(|(name, account)| {
            let binding = Binding {
                epoch: account.epoch,
                ..account.settings.as_ref()?.binding.clone()
            };
            let contents = ReplicaUpdate {
                added_tokens: account.sessions.list_tokens().cloned().collect(),
                removed_tokens: Vec::new(),
                added_urls: account.result_urls.save(),
                is_logout_queue_full: self.was_queue_full,
            };
            Some((name.clone(), binding, contents))
        })
    }

    pub fn list_accounts(&self) -> BTreeMap<Arc<str>, (Account, TokenKind)> {
        let accounts = self.accounts.iter().filter_map(|(name, account)| {
            let binding = &account.settings.as_ref()?.binding;
            Some((name.clone(), (binding.account.clone()?, binding.token_kind)))
        });
        accounts.collect()
    }

    pub fn save(&self) -> SavedStore {
        let accounts = self.accounts.iter().map(|(name, account)| {
            let saved = SavedAccount {
                metadata: account.metadata.clone(),
                epoch: account.epoch,
                sessions: account.sessions.encrypt(self.logouts.token_cipher()),
                session_owner: account.owner.clone(),
                results: account.result_urls.save(),
            };
            (name.clone(), Box::new(saved))
        });
        let mut other_accounts = BTreeMap::from_iter(accounts);
        SavedStore {
            default_account: other_accounts.remove(DEFAULT_SERVICE).unwrap_or_default(),
            other_accounts,
            pending_logouts: self.logouts.save(),
        }
    }
}
