//! Dispatches to the implementation of each kind of `token` source in the policy.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use secrecy::{ExposeSecret, SecretString};
use tokio::time::sleep;

use super::aws_keys;
use super::aws_role::RoleSession;
use super::broker::BrokerClient;
use super::command::CommandSource;
use super::file::{Format, MIN_READ_INTERVAL, TokenFile};
use super::lease::Lease;
use super::mint::{MintCoordinator, Minter};
use super::oauth::{RefreshCoordinator, Refresher};
use super::state::MAX_BACKOFF;
use super::{CredentialError, CredentialValue, Principal, Token};
use interceptor_proxy::dial::Dialer;
use interceptor_proxy::policy::{Service, ServiceKind, TokenSource, read_env_keys, read_env_token};

/// Timers stop while the machine is suspended, so a long one is checked against the wall clock.
const MAX_OAUTH_POLL_INTERVAL: Duration = Duration::from_secs(600);

/// The source of one credential's tokens.
pub enum Source {
    /// A value that never changes: `env` or `value`.
    Fixed(Result<Arc<CredentialValue>, CredentialError>),
    Async(AsyncSource),
}

/// A source whose fetch does I/O.
pub enum AsyncSource {
    File(Arc<TokenFile>),
    Command(Box<CommandSource>),
    Broker(Box<BrokerClient>),
    /// The refresher, and the watched `refresh_token_file`.
    OAuth(Arc<Refresher>, Arc<TokenFile>),
    Minting(Minter),
    AwsRole(Box<RoleSource>),
}

/// The keys with which a role is assumed, and the sandbox's session of that role.
pub struct RoleSource {
    keys: Source,
    session: RoleSession,
}

impl RoleSource {
    fn get_async_keys(&self) -> Option<&AsyncSource> {
        match &self.keys {
            Source::Fixed(_) => None,
            Source::Async(source) => Some(source),
        }
    }
}

impl Source {
    /// Creates the source that `service.token` configures, without fetching.
    pub fn new(
        service: &Service,
        principal: Principal<'_>,
        dialer: &Dialer,
        refresh_coordinator: &RefreshCoordinator,
        mint_coordinator: &MintCoordinator,
        run_commands_as: Option<(u32, u32)>,
    ) -> anyhow::Result<Self> {
        let aws = match &service.kind {
            ServiceKind::Aws(settings) => Some(settings),
            _ => None,
        };
        let source = Self::from_token(
            service,
            principal,
            dialer,
            refresh_coordinator,
            mint_coordinator,
            run_commands_as,
        )?;
        Ok(
            match aws.and_then(|aws| RoleSession::new(aws, principal, dialer)) {
                Some(session) => Self::Async(AsyncSource::AwsRole(Box::new(RoleSource {
                    keys: source,
                    session,
                }))),
                None => source,
            },
        )
    }

    fn from_token(
        service: &Service,
        principal: Principal<'_>,
        dialer: &Dialer,
        refresh_coordinator: &RefreshCoordinator,
        mint_coordinator: &MintCoordinator,
        run_commands_as: Option<(u32, u32)>,
    ) -> anyhow::Result<Self> {
        let is_aws = matches!(service.kind, ServiceKind::Aws(_));
        let source =
            match &service.token {
                TokenSource::File(path) if is_aws => {
                    AsyncSource::File(TokenFile::with_format(path, Format::AwsKeys(None)))
                }
                TokenSource::Dotenv { path, key } if is_aws => AsyncSource::File(
                    TokenFile::with_format(path, Format::AwsKeys(Some(key.clone()))),
                ),
                TokenSource::Env(name) if is_aws => {
                    return Self::from_fixed_keys(&read_env_keys(name)?)
                        .with_context(|| format!("can't use the variable {name}"));
                }
                TokenSource::Value(value) if is_aws => {
                    return Self::from_fixed_keys(value.expose_secret())
                        .context("can't use `token.value`");
                }
                TokenSource::File(path) => AsyncSource::File(TokenFile::new(path)),
                TokenSource::Dotenv { path, key } => {
                    AsyncSource::File(TokenFile::with_format(path, Format::Dotenv(key.clone())))
                }
                TokenSource::Env(name) => {
                    return Self::from_fixed_value(&read_env_token(name)?)
                        .with_context(|| format!("can't use the variable {name}"));
                }
                TokenSource::Value(value) => {
                    return Self::from_fixed_value(value).context("can't use `token.value`");
                }
                TokenSource::NotPersisted => {
                    let error = anyhow!(
                        "the token was passed by value and not saved across the engine's restart, \
                     because the state directory is not in memory: pass it again"
                    );
                    return Ok(Self::Fixed(Err(error.into())));
                }
                TokenSource::Command(command) => AsyncSource::Command(Box::new(
                    CommandSource::new(command, service, principal, run_commands_as),
                )),
                TokenSource::Broker(broker) => AsyncSource::Broker(Box::new(BrokerClient::new(
                    broker, service, principal, dialer,
                )?)),
                TokenSource::Minting(config) => {
                    AsyncSource::Minting(mint_coordinator.create_minter(config, service, dialer)?)
                }
                TokenSource::OAuth(oauth) => AsyncSource::OAuth(
                    refresh_coordinator.create_refresher(oauth, service, dialer)?,
                    TokenFile::new(&oauth.refresh_token_file),
                ),
            };
        Ok(Self::Async(source))
    }

    fn from_fixed_keys(text: &str) -> anyhow::Result<Self> {
        let (token, _) = aws_keys::parse_keys(text.as_bytes())?;
        Ok(Self::Fixed(Ok(Arc::new(token.into()))))
    }

    fn from_fixed_value(value: &SecretString) -> anyhow::Result<Self> {
        let secret = Token::parse(value.expose_secret().as_bytes())?;
        Ok(Self::Fixed(Ok(Arc::new(secret.into()))))
    }
}

impl AsyncSource {
    /// Fetches a token, bypassing the cache.
    pub async fn fetch(&self) -> Result<Lease, CredentialError> {
        match self {
            Self::File(file) => file.fetch().await,
            Self::Command(command) => command.fetch().await,
            Self::Broker(broker) => broker.fetch().await,
            Self::Minting(minter) => minter.fetch().await,
            Self::AwsRole(role) => match &role.keys {
                Source::Fixed(keys) => role.session.fetch(&*keys.clone()?, None).await,
                Source::Async(source) => {
                    let keys = Box::pin(source.fetch()).await?;
                    role.session.fetch(&keys.value, Some(keys.validity)).await
                }
            },
            Self::OAuth(refresher, file) => {
                file.read_token().await?;
                refresher.fetch().await
            }
        }
    }

    /// Returns the longest delay before a failed fetch is repeated.
    pub fn max_backoff(&self) -> Duration {
        match self {
            Self::File(_) => MIN_READ_INTERVAL,
            Self::Broker(broker) => broker.interval().min(MAX_BACKOFF),
            Self::Command(_) | Self::OAuth(..) | Self::Minting(_) => MAX_BACKOFF,
            Self::AwsRole(_) => MAX_BACKOFF,
        }
    }

    /// Returns whether the last token stays in use, until it expires, after a failed fetch.
    pub fn keeps_token_on_failure(&self) -> bool {
        match self {
            Self::AwsRole(role) => role
                .get_async_keys()
                .is_none_or(Self::keeps_token_on_failure),
            _ => !matches!(self, Self::File(_)),
        }
    }

    /// Returns the maximum delay before the first background fetch.
    pub fn max_start_delay(&self) -> Duration {
        match self {
            Self::File(_) | Self::OAuth(..) | Self::Minting(_) => Duration::from_secs(1),
            Self::AwsRole(role) => {
                (role.get_async_keys()).map_or(MAX_BACKOFF, |it| it.max_start_delay())
            }
            Self::Command(command) => command.interval(),
            Self::Broker(broker) => broker.interval(),
        }
    }

    /// Returns the maximum time between background checks for a due fetch, or `None` if a fetch
    /// could not detect a revocation.
    pub fn poll_interval(&self, is_revoked: bool) -> Option<Duration> {
        match self {
            Self::File(_) => None,
            Self::AwsRole(role) => role.get_async_keys()?.poll_interval(is_revoked),
            Self::Command(command) => command.can_revoke().then(|| command.interval()),
            Self::Broker(broker) => Some(broker.interval()),
            // A revoked grant is not polled. The first request after a new sign-in refreshes it.
            Self::OAuth(..) => (!is_revoked).then_some(MAX_OAUTH_POLL_INTERVAL),
            Self::Minting(minter) => {
                (minter.can_detect_revocation() && !is_revoked).then_some(MAX_OAUTH_POLL_INTERVAL)
            }
        }
    }

    /// Resolves when the source has changed, so that a fetch is needed before it is due.
    pub async fn wait_for_change(&self) {
        match self {
            Self::File(file) => file.wait_for_change().await,
            Self::Minting(minter) => minter.wait_for_change().await,
            Self::AwsRole(role) => match role.get_async_keys() {
                Some(source) => Box::pin(source.wait_for_change()).await,
                None => std::future::pending().await,
            },
            // The engine's own rotation changes the file too, and must not cause another refresh.
            Self::OAuth(_, file) => loop {
                file.wait_for_change().await;
                if file.is_removed().await {
                    return;
                }
                sleep(MIN_READ_INTERVAL).await;
            },
            Self::Command(_) | Self::Broker(_) => std::future::pending().await,
        }
    }
}
