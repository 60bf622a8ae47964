//! Compares text as a case-insensitive server does.

/// Case-folds `text`. It converts to upper case first, so that `ſ` equals `s`.
pub(crate) fn case_fold(text: &str) -> impl Iterator<Item = char> {
    text.chars().map(|letter| {
        if letter.is_ascii() {
            return letter.to_ascii_lowercase();
        }
        let upper = letter.to_uppercase().next().unwrap_or(letter);
        upper.to_lowercase().next().unwrap_or(upper)
    })
}
