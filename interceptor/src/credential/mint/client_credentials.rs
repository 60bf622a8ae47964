//! The `client_credentials` source: the OAuth 2.0 grant of RFC 6749, section 4.4.

use std::time::SystemTime;

use anyhow::Context;

use crate::credential::Token;
use crate::credential::lease::Lease;
use crate::credential::token_endpoint::{BasicClient, TokenResponse, send_form};
use interceptor_proxy::dial::Dialer;
use interceptor_proxy::policy::{ClientAuthMethod, ClientCredentials};

/// Returns an access token for `client`. `secret` is the content of `client_secret_file`.
pub async fn mint_token(
    client: &ClientCredentials,
    secret: &[u8],
    dialer: &Dialer,
) -> anyhow::Result<Lease> {
    let secret = Token::parse(secret)
        .with_context(|| format!("can't use {}", client.client_secret_file.display()))?;
    let mut form = vec![("grant_type", "client_credentials")];
    for (name, value) in [
        ("scope", &client.scope),
        ("audience", &client.audience),
        ("resource", &client.resource),
    ] {
        form.extend(value.as_deref().map(|value| (name, value)));
    }
    let (url, issued_at) = (&client.token_url.0, SystemTime::now());
    let response = match client.auth_method {
        ClientAuthMethod::Basic => {
            let client = BasicClient {
                id: &client.client_id,
                secret: &secret,
            };
            client.send_form(url, &form, &mut false, dialer).await?
        }
        ClientAuthMethod::Post => {
            form.extend([
                ("client_id", &*client.client_id),
                ("client_secret", secret.expose()),
            ]);
            send_form(url, &form, None, dialer).await?
        }
    };
    TokenResponse::parse(&response)?.create_lease(issued_at)
}
