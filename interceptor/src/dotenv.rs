//! Parses `.env` files.
//!
//! The format has no specification. This is the syntax that the shell, Docker Compose and the
//! `dotenv` libraries of Node and Python have in common. A line that is not an assignment is
//! skipped, as those libraries do, so parsing never fails. No error quotes a value.

use std::ops::Range;

use anyhow::{Context, bail, ensure};
use zeroize::Zeroizing;

/// The maximum size of a `.env` file that the engine reads.
pub const MAX_FILE_BYTES: usize = 1024 * 1024;

const UTF8_BOM: &[u8] = "\u{feff}".as_bytes();

/// One `NAME=value` of a file. It has no `Debug`, because it borrows the value.
#[derive(Clone)]
pub struct Assignment<'a> {
    /// The variable's name.
    pub name: &'a str,
    /// The byte range of the value in the parsed text, without its quotes or a trailing comment.
    pub value_range: Range<usize>,
    raw_value: &'a [u8],
    quoting: Quoting,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Quoting {
    Unquoted,
    /// Single quotes or backticks.
    Literal,
    Double,
    /// The opening quote has no match at the end of a line. The value is the rest of its line.
    Unbalanced,
}

impl Assignment<'_> {
    /// Returns the value with its escape sequences decoded. Fails if its quotes are unbalanced, or
    /// if it needs the expansion of a variable or a command.
    pub fn decode_value(&self) -> anyhow::Result<Zeroizing<String>> {
        let text = str::from_utf8(self.raw_value)
            .ok()
            .context("the value is not UTF-8")?;
        if self.quoting == Quoting::Unbalanced {
            bail!("the value has no closing quote, or has text after its closing quote");
        }
        // A `$` elsewhere is common in passwords, and the `dotenv` libraries keep it.
        let is_reference = text.strip_prefix('$').is_some_and(|name| {
            let is_name_byte = |byte: u8| matches!(byte, b'A'..=b'Z' | b'0'..=b'9' | b'_' );
            name.starts_with('(') || (!name.is_empty() && name.bytes().all(is_name_byte))
        });
        ensure!(
            self.quoting == Quoting::Literal || !(is_reference || text.contains("${")),
            "the value refers to a variable or a command, which is not expanded: write the value \
             itself, in single quotes if it contains `$`"
        );
        // Preallocated, because a reallocation would leave a copy of the value in freed memory.
        let mut value = Zeroizing::new(String::with_capacity(text.len()));
        let mut characters = text.chars().peekable();
        while let Some(character) = characters.next() {
            let unescaped = match (character, self.quoting, characters.peek()) {
                ('\\', Quoting::Double, Some('n')) => Some('\n'),
                ('\\', Quoting::Double, Some('r')) => Some('\r'),
                ('\\', Quoting::Double, Some(&next @ ('"' | '\\' | '$'))) => Some(next),
                ('\\', Quoting::Literal, Some('\'')) => Some('\''),
                _ => None,
            };
            if unescaped.is_some() {
                characters.next();
            }
            value.push(unescaped.unwrap_or(character));
        }
        Ok(value)
    }
}

/// Returns the assignments of `text` in file order, including duplicates. The last one of a name
/// takes effect. Convert UTF-16 first, with `secret_file::convert_utf16`.
pub fn parse(text: &[u8]) -> Vec<Assignment<'_>> {
    let offset = if text.starts_with(UTF8_BOM) {
        UTF8_BOM.len()
    } else {
        0
    };
    let mut cursor = Cursor { text, offset };
    let mut assignments = Vec::new();
    while cursor.offset < text.len() {
        assignments.extend(cursor.parse_assignment());
        cursor.take_while(|byte| !is_line_break(byte));
        cursor.take_while(is_line_break);
    }
    assignments
}

#[derive(Clone, Copy)]
struct Cursor<'a> {
    text: &'a [u8],
    offset: usize,
}

impl<'a> Cursor<'a> {
    fn remainder(&self) -> &'a [u8] {
        &self.text[self.offset..]
    }

    fn take_while(&mut self, predicate: impl Fn(u8) -> bool) -> &'a [u8] {
        let rest = self.remainder();
        let length = rest.iter().take_while(|&&byte| predicate(byte)).count();
        self.offset += length;
        &rest[..length]
    }

    fn parse_assignment(&mut self) -> Option<Assignment<'a>> {
        self.take_while(is_blank);
        let mut name = self.take_while(is_name_byte);
        self.take_while(is_blank);
        if name == b"export" && !self.remainder().starts_with(b"=") {
            name = self.take_while(is_name_byte);
            self.take_while(is_blank);
        }
        // Docker Compose and Node also accept `NAME: value`.
        if name.is_empty() || !matches!(self.remainder(), [b'=', ..] | [b':', b' ' | b'\t', ..]) {
            return None;
        }
        self.offset += 1;
        self.take_while(is_blank);
        let (value_range, quoting) = match self.remainder().first() {
            Some(&quote @ (b'"' | b'\'' | b'`')) => self.parse_quoted_value(quote),
            _ => (self.parse_unquoted_value(), Quoting::Unquoted),
        };
        Some(Assignment {
            name: str::from_utf8(name).ok()?,
            raw_value: &self.text[value_range.clone()],
            value_range,
            quoting,
        })
    }

    /// A `#` starts a comment only after a blank, as in the shell.
    fn parse_unquoted_value(&mut self) -> Range<usize> {
        let start = self.offset;
        let line = self.take_while(|byte| !is_line_break(byte));
        let is_comment =
            |&index: &usize| self.text[index] == b'#' && is_blank(self.text[index - 1]);
        let end = (start..self.offset).find(is_comment).unwrap_or(self.offset);
        start..start + line[..end - start].trim_ascii_end().len()
    }

    fn parse_quoted_value(&mut self, quote: u8) -> (Range<usize>, Quoting) {
        let start = self.offset + 1;
        let mut end = start;
        while let Some(&byte) = self.text.get(end) {
            if byte == quote {
                if !self.is_end_of_value(end + 1) {
                    break;
                }
                self.offset = end + 1;
                let quoting = if quote == b'"' {
                    Quoting::Double
                } else {
                    Quoting::Literal
                };
                return (start..end, quoting);
            }
            // The shell has no escapes in single quotes, so `'C:\dir\'` is complete.
            let is_escape = byte == b'\\'
                && (quote == b'"'
                    || (self.text.get(end + 1) == Some(&quote) && !self.is_end_of_value(end + 2)));
            end += if is_escape { 2 } else { 1 };
        }
        let line = self.take_while(|byte| !is_line_break(byte));
        (start - 1..start - 1 + line.len(), Quoting::Unbalanced)
    }

    /// Returns whether the line has at most a comment from `offset` on.
    fn is_end_of_value(&self, offset: usize) -> bool {
        let next = self.text[offset..].iter().find(|&&byte| !is_blank(byte));
        matches!(next, None | Some(b'#' | b'\r' | b'\n'))
    }
}

fn is_name_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'.' | b'-')
}

fn is_blank(byte: u8) -> bool {
    matches!(byte, b' ' | b'\t')
}

fn is_line_break(byte: u8) -> bool {
    matches!(byte, b'\r' | b'\n')
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    fn decode_all(text: &[u8]) -> Vec<String> {
        let format = |it: &Assignment| format!("{}={}", it.name, *it.decode_value().unwrap());
        parse(text).iter().map(format).collect()
    }

    #[test]
    fn parse_accepts_common_syntax() {
        let cases: [(&[u8], &[&str]); 14] = [
            (b"\xef\xbb\xbfA=1\r\nB=2\r\n", &["A=1", "B=2"]),
            (
                b"  export\tA = 1 \nexport=2\nexport B",
                &["A=1", "export=2"],
            ),
            (b"# A=1 caf\xe9\nnot an assignment\n=1\nB=2", &["B=2"]),
            (
                b"A=a#b # comment\nB= # comment\nC=#c",
                &["A=a#b", "B=", "C=#c"],
            ),
            (
                b"A=\"a # b\" # it's\nB='b'#c\nC=`c`",
                &["A=a # b", "B=b", "C=c"],
            ),
            (b"A=\"a\nB=b\n\"\nC=c", &["A=a\nB=b\n", "C=c"]),
            (br#"A="a\"\\\n\$b\d""#, &["A=a\"\\\n$b\\d"]),
            (br"A='it\'s\n${B}'", &[r"A=it's\n${B}"]),
            (b"A='C:\\dir\\'\nB='b'", &["A=C:\\dir\\", "B=b"]),
            (b"A=1\nA=2", &["A=1", "A=2"]),
            (b"A=QUJD==\nB=pa$$word", &["A=QUJD==", "B=pa$$word"]),
            (b"a.b-c: 1\nhttps://example.com", &["a.b-c=1"]),
            (b"A=\nB=\"\"", &["A=", "B="]),
            (b"", &[]),
        ];
        for (text, expected) in cases {
            assert_eq!(decode_all(text), expected);
        }
    }

    #[test]
    fn invalid_value_fails_without_quoting_it_or_hiding_later_lines() {
        for (line, cause) in [
            (&b"A=\"hunter2"[..], "no closing quote"),
            (b"A='hunter2' x", "text after"),
            (b"A=\"${hunter2}\"", "not expanded"),
            (b"A=$(cat hunter2)", "not expanded"),
            (b"A=$OTHER", "not expanded"),
            (b"A=hunter2\xff", "not UTF-8"),
        ] {
            let text = [line, b"\nB=\"b\"\n"].concat();
            let assignments = parse(&text);
            let message = assignments[0].decode_value().unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
            assert!(!message.contains("hunter2"), "{message}");
            assert_eq!(*assignments[1].decode_value().unwrap(), "b");
        }
    }

    proptest! {
        #![proptest_config(Config {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Config::default()
        })]

        #[test]
        fn written_values_are_parsed_back(
            entries in prop::collection::vec(
                ("(export )?", "[A-Z_]{1,4}", "(?s)[ -~\né]{0,12}", "( # [ -~]{0,6})?\r?\n"),
                0..6,
            ),
        ) {
            let (mut text, mut expected) = (String::new(), Vec::new());
            for (prefix, name, value, suffix) in entries {
                prop_assume!(!value.contains("${"));
                let escaped = value.replace('\\', r"\\").replace('"', "\\\"").replace('$', r"\$");
                text += &format!("{prefix}{name}=\"{escaped}\"{suffix}");
                expected.push(format!("{name}={value}"));
            }
            prop_assert_eq!(decode_all(text.as_bytes()), expected);
        }

        #[test]
        fn value_ranges_are_ordered_and_in_bounds(text in "(A=|export |[\"'`\\\\ #:$a\r\n]){0,24}") {
            let mut previous_end = 0;
            for assignment in parse(text.as_bytes()) {
                let range = assignment.value_range.clone();
                prop_assert!(previous_end < range.start && range.start <= range.end);
                prop_assert_eq!(&text.as_bytes()[range.clone()], assignment.raw_value);
                previous_end = range.end;
            }
        }
    }
}
