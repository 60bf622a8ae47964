//! Detects syntax that was copied together with a token. The upstream server would reject such a
//! token with an unhelpful error.

/// Describes the syntax around the token in `line`, if there is any.
pub fn detect_paste_error(line: &str) -> Option<&'static str> {
    let first_word = line.split_once(' ').map_or("", |(word, _)| word);
    let unterminated = line.trim_end_matches([',', ';']).as_bytes();
    match (unterminated, first_word.to_ascii_lowercase().as_str()) {
        ([b'{', .., b'}'], _) => Some("is JSON"),
        (_, "bearer" | "authorization:") => Some("is a header, with `Bearer` or a name in front"),
        (_, word)
            if ["export", "set", "setx"].contains(&word)
                || line.starts_with("$env:")
                || is_assignment(line) =>
        {
            Some("is an assignment, NAME=value (the `dotenv` source reads those)")
        }
        ([b'"', .., b'"'] | [b'\'', .., b'\''] | [b'`', .., b'`'], _) => Some("is in quotes"),
        _ if [" #", "\t#", " // "].iter().any(|it| line.contains(it)) => {
            Some("is followed by a comment")
        }
        _ if line.starts_with(['\u{201c}', '\u{2018}']) => Some("is in quotes"),
        ([b'<', .., b'>'], _) => Some("is in angle brackets"),
        (_, "machine") => Some("is a line of a .netrc file"),
        _ if line.contains(":_authToken=") => Some("is a line of an .npmrc file"),
        _ if line
            .split_once(": ")
            .is_some_and(|(name, _)| is_secret_name(name)) =>
        {
            Some("has a name and a colon in front")
        }
        _ => None,
    }
}

/// A token can contain `=` too: as base64 padding, before a checksum, or in a query or a cookie.
fn is_assignment(line: &str) -> bool {
    let Some((name, value)) = line.split_once('=') else {
        return false;
    };
    let is_variable = name.bytes().all(|byte| matches!(byte, b'A'..=b'Z' | b'_'));
    let has_assignment_syntax = name.ends_with(' ') || value.starts_with(['"', '\'']);
    !name.is_empty()
        && !value.trim_start_matches('=').is_empty()
        && (is_variable
            || (is_identifier(name.trim_end()) && has_assignment_syntax)
            || (is_secret_name(name) && !value.contains(['&', ';'])))
}

fn is_identifier(name: &str) -> bool {
    name.bytes()
        .all(|byte| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte))
}

fn is_secret_name(name: &str) -> bool {
    const MAX_NAME_LENGTH: usize = 40;
    let name = name.to_ascii_lowercase();
    let suffixes = ["token", "key", "secret", "password", "_pat"];
    name.len() <= MAX_NAME_LENGTH
        && is_identifier(&name)
        && suffixes.iter().any(|suffix| name.ends_with(suffix))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn syntax_around_token_is_named() {
        for (line, cause) in [
            ("api_key=abc", "assignment"),
            ("S3_TOKEN=abc", "assignment"),
            ("token = \"abc\"", "assignment"),
            ("auth='abc'", "assignment"),
            ("abc # prod", "comment"),
            ("\"abc\" # prod", "comment"),
            ("\"abc\",", "quotes"),
            ("x-api-key: abc", "colon"),
            ("set TOKEN=abc", "assignment"),
            ("$env:TOKEN = 'abc'", "assignment"),
            ("abc\t# prod", "comment"),
            ("\u{201c}abc\u{201d}", "quotes"),
            ("<abc>", "angle brackets"),
            ("machine example.com login ann password abc", ".netrc"),
            ("//registry.example.com/:_authToken=abc", ".npmrc"),
        ] {
            let problem = detect_paste_error(line).unwrap_or_default();
            assert!(problem.contains(cause), "{line}: {problem}");
        }
    }

    #[test]
    fn token_with_punctuation_is_accepted() {
        for token in [
            "sv=2024-11-04&sig=abc",
            "sid=abc",
            "a#b",
            "id:secret",
            "abckey==",
        ] {
            assert_eq!(detect_paste_error(token), None, "{token}");
        }
    }
}
