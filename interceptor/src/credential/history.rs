//! The recent secrets of one service in one sandbox, which a server could still echo.

use std::sync::Arc;

use super::Token;

/// Bounds the matcher's memory and its rate of false hash matches.
const MAX_SECRET_COUNT: usize = 4;

/// Distinct secrets, newest first.
#[derive(Clone, Default)]
pub struct SecretHistory {
    secrets: Vec<Arc<Token>>,
}

impl SecretHistory {
    /// Returns the secrets, newest first.
    pub fn secrets(&self) -> &[Arc<Token>] {
        &self.secrets
    }

    /// Returns the history with `secret` as its newest entry.
    pub fn with_newest(&self, secret: &Token) -> Self {
        self.with_secrets(
            [&Arc::new(secret.duplicate())]
                .into_iter()
                .chain(&self.secrets),
        )
    }

    /// Returns the history with `older` after its own entries.
    pub fn with_older(&self, older: &[Arc<Token>]) -> Self {
        self.with_secrets(self.secrets.iter().chain(older))
    }

    /// Returns whether both hold the same secrets in the same order.
    pub fn has_same_secrets(&self, other: &Self) -> bool {
        are_equal(&self.secrets, &other.secrets)
    }

    fn with_secrets<'a>(&self, candidates: impl Iterator<Item = &'a Arc<Token>>) -> Self {
        let mut secrets = Vec::<Arc<Token>>::new();
        for candidate in candidates {
            let is_new = secrets
                .iter()
                .all(|token| token.expose() != candidate.expose());
            if is_new && secrets.len() < MAX_SECRET_COUNT {
                secrets.push(candidate.clone());
            }
        }
        Self { secrets }
    }
}

fn are_equal(left: &[Arc<Token>], right: &[Arc<Token>]) -> bool {
    (left.iter().map(|token| token.expose())).eq(right.iter().map(|token| token.expose()))
}
