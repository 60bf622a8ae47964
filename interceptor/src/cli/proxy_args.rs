//! The options that route the engine's connections through an HTTP proxy.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use interceptor_proxy::dial::HttpProxy;

use crate::secret_file;

#[derive(Clone, Default, clap::Args)]
#[command(about = None, long_about = None)]
pub struct ProxyArgs {
    /// Reach upstreams, brokers and token endpoints through this HTTP proxy
    #[arg(
        long,
        value_name = "URL",
        env = "INTERCEPTOR_PROXY",
        hide_env_values = true
    )]
    pub proxy: Option<String>,

    /// A file that holds USER:PASSWORD for the proxy
    #[arg(long, value_name = "FILE", env = "INTERCEPTOR_PROXY_AUTH_FILE")]
    pub proxy_auth_file: Option<PathBuf>,

    /// Domains, addresses and networks to reach without the proxy, separated by commas
    #[arg(long, value_name = "LIST", env = "INTERCEPTOR_NO_PROXY")]
    pub no_proxy: Option<String>,
}

impl ProxyArgs {
    /// Returns `None` if no proxy is set.
    pub fn load(&self) -> Result<Option<HttpProxy>> {
        let Some(url) = self.proxy.as_deref().filter(|url| !url.trim().is_empty()) else {
            ensure!(
                self.proxy_auth_file.is_none(),
                "--proxy-auth-file needs --proxy"
            );
            return Ok(None);
        };
        let login = self
            .proxy_auth_file
            .as_deref()
            .map(secret_file::read_secret)
            .transpose()?;
        HttpProxy::new(url, login, self.no_proxy.as_deref().unwrap_or_default()).map(Some)
    }
}
