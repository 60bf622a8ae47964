//! Snowflake sessions, and the list of those that one sandbox has opened.

use std::collections::{HashSet, VecDeque};

use serde::{Deserialize, Serialize};

use crate::base::cipher::Cipher;

/// Starts a stored token that is encrypted. An earlier release stored tokens as they are.
const ENCRYPTED_PREFIX: &str = "encrypted:";
/// A driver's thread may still hold a token that another has renewed. Its request must reach
/// Snowflake, which reports that the token has expired.
const MAX_TOKENS_PER_KIND: usize = 3;

/// The tokens of one session, newest first. It has no `Debug`, so that it can't be logged.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Session {
    pub tokens: Vec<String>,
    pub masters: Vec<String>,
}

impl Session {
    /// Returns the session tokens and the master tokens.
    pub fn list_tokens(&self) -> impl Iterator<Item = &String> {
        self.tokens.iter().chain(&self.masters)
    }

    /// Returns the form for a record.
    pub fn encrypt(&self, cipher: &Cipher) -> Self {
        self.map_tokens(|token| {
            let encrypted = cipher.encrypt(&[], token.as_bytes());
            Some(format!("{ENCRYPTED_PREFIX}{encrypted}"))
        })
    }

    /// Reverses [`Self::encrypt`]. Returns `None` if a reboot has destroyed the key. The session is
    /// then left to expire.
    pub fn decrypt(&self, cipher: &Cipher) -> Option<Self> {
        let session = self.map_tokens(|token| match token.strip_prefix(ENCRYPTED_PREFIX) {
            Some(encrypted) => {
                String::from_utf8(cipher.decrypt(&[], encrypted.as_bytes())?.to_vec()).ok()
            }
            None => Some(token.to_owned()),
        });
        let has_tokens = session.list_tokens().next().is_some();
        has_tokens.then_some(session)
    }

    fn map_tokens(&self, convert: impl Fn(&str) -> Option<String>) -> Self {
        let convert_all = |tokens: &[String]| tokens.iter().filter_map(|it| convert(it)).collect();
        Self {
            tokens: convert_all(&self.tokens),
            masters: convert_all(&self.masters),
        }
    }

    /// Adds the tokens of a renewal, and drops the oldest.
    pub fn add_tokens(&mut self, renewed: Self) {
        let kinds = [
            (&mut self.tokens, renewed.tokens),
            (&mut self.masters, renewed.masters),
        ];
        for (tokens, mut newest) in kinds {
            tokens.retain(|token| !newest.contains(token));
            newest.append(tokens);
            newest.truncate(MAX_TOKENS_PER_KIND);
            *tokens = newest;
        }
    }
}

/// Sessions, the least recently used first.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct SessionList(VecDeque<Session>);

impl SessionList {
    /// Adds `session` as the most recently used. Returns the session that `max_count` evicts.
    pub fn insert(&mut self, session: Session, max_count: usize) -> Option<Session> {
        let is_full = self.0.len() >= max_count;
        let evicted = is_full.then(|| self.0.pop_front()).flatten();
        self.0.push_back(session);
        evicted
    }

    /// Makes the sessions that have one of `used_tokens` the most recently used.
    pub fn mark_used(&mut self, used_tokens: &[String]) {
        let used_tokens: HashSet<_> = used_tokens.iter().collect();
        let is_used = |session: &Session| session.list_tokens().any(|it| used_tokens.contains(it));
        self.0.make_contiguous().sort_by_cached_key(is_used);
    }

    /// Removes and returns the session that has `token`.
    pub fn remove(&mut self, token: &str) -> Option<Session> {
        let has_token = |session: &Session| session.list_tokens().any(|it| it == token);
        self.0.remove(self.0.iter().rposition(has_token)?)
    }

    /// Removes and returns all sessions.
    pub fn take_all(&mut self) -> VecDeque<Session> {
        std::mem::take(&mut self.0)
    }

    /// Returns the form for a record.
    pub fn encrypt(&self, cipher: &Cipher) -> Self {
        Self(self.0.iter().map(|it| it.encrypt(cipher)).collect())
    }

    /// Reverses [`Self::encrypt`], without the sessions that can't be decrypted.
    pub fn decrypt(&self, cipher: &Cipher) -> Self {
        Self(self.0.iter().filter_map(|it| it.decrypt(cipher)).collect())
    }

    /// Returns the tokens of all sessions.
    pub fn list_tokens(&self) -> impl Iterator<Item = &String> {
        self.0.iter().flat_map(Session::list_tokens)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_session(token: &str, master: &str) -> Session {
        Session {
            tokens: vec![token.into()],
            masters: vec![master.into()],
        }
    }

    #[test]
    fn insert_evicts_least_recently_used_session() {
        let mut sessions = SessionList::default();
        for name in ["a", "b", "c"] {
            assert!(sessions.insert(create_session(name, "master"), 3).is_none());
        }
        sessions.mark_used(&["a".into()]);
        let evicted = sessions.insert(create_session("d", "master"), 3);
        assert_eq!(evicted.unwrap().tokens, ["b"]);
        assert!(sessions.remove("b").is_none());
        assert!(sessions.remove("a").is_some());
    }

    #[test]
    fn renewals_keep_a_bounded_history() {
        let mut session = create_session("first", "master");
        for round in 0..5 {
            session.add_tokens(create_session(&format!("renewed-{round}"), "master"));
        }
        assert_eq!(session.tokens, ["renewed-4", "renewed-3", "renewed-2"]);
        assert_eq!(session.masters, ["master"]);
    }
}
