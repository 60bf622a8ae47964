//! The text by which a client learns of a refusal, in any protocol.

use crate::audit::escape_for_terminal;
use crate::base::refusal::Refusal;

const MAX_MESSAGE_CHARS: usize = 1024;

/// Returns one line with the reason and the message of `refusal`.
pub(crate) fn format_refusal(refusal: &Refusal) -> String {
    let text = escape_for_terminal(&refusal.message, MAX_MESSAGE_CHARS);
    format!(
        "interceptor refused the request ({}): {text}",
        refusal.reason
    )
}
