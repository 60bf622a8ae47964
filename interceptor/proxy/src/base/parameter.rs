//! Splits URL-encoded text into parameters, and compares their names as web frameworks do.

use std::borrow::Cow;
use std::ops::Range;

use percent_encoding::percent_decode;

/// One parameter of a query or a form body.
pub(crate) struct Pair<'t> {
    text: &'t [u8],
    /// The byte range of the percent-encoded name in the text.
    pub name: Range<usize>,
    /// The byte range of the percent-encoded value in the text.
    pub value: Range<usize>,
}

impl<'t> Pair<'t> {
    /// Returns the name as it was sent.
    pub fn raw_name(&self) -> &'t [u8] {
        &self.text[self.name.clone()]
    }

    /// Returns the percent-decoded value.
    pub fn decode_value(&self) -> Cow<'t, [u8]> {
        percent_decode(&self.text[self.value.clone()]).into()
    }

    /// Returns whether every server reads this as a whole parameter called `name`. One that splits
    /// only at `&` would read a parameter beside a `;` as part of another value.
    pub fn is_exactly(&self, name: &str) -> bool {
        percent_decode(self.raw_name()).eq(name.bytes())
            && self.text[..self.name.start].last() != Some(&b';')
            && self.text.get(self.value.end) != Some(&b';')
    }
}

/// Splits at `;` as well as `&`, since some servers do, so that no parameter can hide in another.
pub(crate) fn split_pairs(text: &[u8]) -> impl Iterator<Item = Pair<'_>> + Clone {
    let mut next_start = 0;
    let ends = memchr::memchr2_iter(b'&', b';', text).chain([text.len()]);
    ends.filter_map(move |end| {
        let start = std::mem::replace(&mut next_start, end + 1);
        let name_end = memchr::memchr(b'=', &text[start..end]).map_or(end, |it| start + it);
        (start < end).then(|| Pair {
            text,
            name: start..name_end,
            value: end.min(name_end + 1)..end,
        })
    })
}

/// Returns whether some server reads the percent-encoded `raw_name` as `expected`, or as an
/// element of it.
///
/// PHP ends a name at a NUL, and reads `.`, a space and `[` as `_`. Rack drops leading brackets.
/// ASP.NET ignores letter case.
pub(crate) fn may_be_named(raw_name: &[u8], expected: &str) -> bool {
    let is_space = |byte: &u8| byte.is_ascii_whitespace() || *byte == b'+';
    let is_padding = |byte: &u8| is_space(byte) || matches!(byte, b'[' | b']');
    let normalize = |byte: u8| match byte {
        b'.' | b' ' | b'+' | b'[' => b'_',
        _ => byte.to_ascii_lowercase(),
    };
    let mut actual = percent_decode(raw_name).skip_while(is_padding);
    let expected = expected.bytes().skip_while(is_padding);
    for expected_byte in expected.filter(|byte| *byte != b']') {
        if actual.find(|byte| *byte != b']').map(normalize) != Some(normalize(expected_byte)) {
            return false;
        }
    }
    matches!(
        actual.find(|byte| !is_space(byte)),
        None | Some(0 | b'[' | b']')
    )
}
