//! The messages between the proxy and the supervisor. They hold tokens, so they have no `Debug`.

use serde::{Deserialize, Serialize};

use super::result_urls::SavedResultUrls;
use super::session::Session;

/// Something that the proxy has read in a response.
#[derive(Serialize, Deserialize)]
pub struct Event {
    /// The epoch under which the request was authorized.
    pub(super) epoch: u64,
    pub(super) change: Change,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Change {
    Login {
        session: Session,
        /// The tokens that requests have used since the previous login, for LRU eviction.
        used_tokens: Vec<String>,
    },
    Renewal {
        presented_token: String,
        new_tokens: Session,
    },
    Logout {
        token: String,
    },
    ResultUrls(SavedResultUrls),
}

/// A change to a replica. Applied to an empty replica, it can also be the whole state.
#[derive(Default, Serialize, Deserialize)]
pub struct ReplicaUpdate {
    pub(super) added_tokens: Vec<String>,
    pub(super) removed_tokens: Vec<String>,
    pub(super) added_urls: SavedResultUrls,
    pub(super) is_logout_queue_full: bool,
}
