//! An incremental JSON reader that reports the values at chosen paths, with their byte offsets.
//!
//! Input is pushed in pieces of any size, and memory doesn't depend on the document. A value that
//! no path leads into is skipped by its quotes and brackets alone, so this is not a validator: it
//! accepts every valid document, and some invalid ones.

use std::ops::Range;

/// The longest string that is reported, in bytes as written.
pub const MAX_STRING_BYTES: usize = 32 * 1024;
const BYTE_ORDER_MARK: [u8; 3] = [0xef, 0xbb, 0xbf];

/// One step from a container to a value in it.
#[derive(Clone, Copy, Debug)]
pub enum Step<'k> {
    Key(&'k str),
    /// A key in any ASCII letter case.
    KeyIgnoringCase(&'k str),
    /// Each item of an array.
    Item,
}

/// The paths of a [`PathReader`].
pub trait PathList {
    /// Returns the number of paths.
    fn count_paths(&self) -> usize;
    /// Returns the step at `level` of the path at `path_index`, or `None` past its end.
    fn get_step(&self, path_index: usize, level: usize) -> Option<Step<'_>>;
}

impl PathList for &[&[Step<'_>]] {
    fn count_paths(&self) -> usize {
        self.len()
    }

    fn get_step(&self, path_index: usize, level: usize) -> Option<Step<'_>> {
        self[path_index].get(level).copied()
    }
}

/// Each path is a list of keys, which match in any ASCII letter case.
impl PathList for Vec<Vec<String>> {
    fn count_paths(&self) -> usize {
        self.len()
    }

    fn get_step(&self, path_index: usize, level: usize) -> Option<Step<'_>> {
        Some(Step::KeyIgnoringCase(self[path_index].get(level)?))
    }
}

/// Paths that are constants.
pub type StaticPaths = &'static [&'static [Step<'static>]];

/// `path_index` is the index of the first of the reader's paths that leads to the value. Offsets
/// count from the first byte that was pushed.
#[derive(Debug, PartialEq, Eq)]
pub enum Event {
    Start {
        path_index: usize,
        offset: u64,
    },
    End {
        path_index: usize,
        /// The whole value, with its quotes or brackets.
        range: Range<u64>,
        value: Value,
    },
}

impl Event {
    /// Returns the index of the path that leads to the value.
    pub fn path_index(&self) -> usize {
        match self {
            Self::Start { path_index, .. } | Self::End { path_index, .. } => *path_index,
        }
    }
}

/// What a reported value holds.
#[derive(Debug, PartialEq, Eq)]
pub enum Value {
    /// With its escapes decoded.
    String(String),
    /// A string that is longer than [`MAX_STRING_BYTES`], or isn't valid Unicode.
    UnreadableString,
    NotString,
}

/// The input has a byte that JSON doesn't allow there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("invalid JSON at byte {offset}")]
pub struct SyntaxError {
    pub offset: u64,
}

/// A set of path indexes, one bit each.
type PathSet = u64;

/// Reads a JSON document, or a sequence of them.
pub struct PathReader<P> {
    paths: P,
    /// The open containers that a path leads into, so no more than the longest path has steps.
    containers: Vec<Container>,
    state: State,
    offset: u64,
    /// The path index and offset of the value that is being skipped, if it is reported.
    reported: Option<(usize, u64)>,
    /// Whether the last byte of the current string is a backslash that starts an escape.
    is_escaped: bool,
    /// The current key or reported string as written, cut off past the limit.
    text: Vec<u8>,
}

struct Container {
    is_object: bool,
    paths: PathSet,
    reported: Option<(usize, u64)>,
}

#[derive(Clone, Copy)]
enum State {
    BeforeValue(PathSet),
    BeforeKey,
    InKey,
    BeforeColon(PathSet),
    InString,
    /// In a number, `true`, `false` or `null`.
    InLiteral,
    Skipping {
        depth: u64,
        is_in_string: bool,
    },
    AfterValue,
    Failed(SyntaxError),
}

impl<P: PathList> PathReader<P> {
    /// Returns a reader for `paths`, of which there may be at most 64.
    pub fn new(paths: P) -> Self {
        assert!(
            paths.count_paths() <= PathSet::BITS as usize,
            "more than 64 paths"
        );
        Self {
            paths,
            containers: Vec::new(),
            state: State::AfterValue,
            offset: 0,
            reported: None,
            is_escaped: false,
            text: Vec::new(),
        }
    }

    /// Reads all of `input`, calling `on_event` in document order. An error is permanent.
    pub fn push(
        &mut self,
        mut input: &[u8],
        mut on_event: impl FnMut(Event),
    ) -> Result<(), SyntaxError> {
        while let Some(&byte) = input.first() {
            match self.state {
                State::Failed(_) => break,
                State::InKey => self.read_key(&mut input),
                State::InString => {
                    if self.read_string(&mut input, self.reported.is_some()) {
                        self.end_value(true, &mut on_event);
                    }
                }
                State::InLiteral if is_literal_byte(byte) => self.advance(&mut input, 1),
                State::InLiteral => self.end_value(false, &mut on_event),
                State::Skipping {
                    depth,
                    is_in_string,
                } => {
                    if self.skip_container(&mut input, depth, is_in_string) {
                        self.end_value(false, &mut on_event);
                    }
                }
                _ if byte.is_ascii_whitespace() => self.advance(&mut input, 1),
                _ if self.offset < 3 && byte == BYTE_ORDER_MARK[self.offset as usize] => {
                    self.advance(&mut input, 1)
                }
                _ => {
                    self.advance(&mut input, 1);
                    self.read_token(byte, &mut on_event);
                }
            }
        }
        match self.state {
            State::Failed(error) => Err(error),
            _ => Ok(()),
        }
    }

    fn advance(&mut self, input: &mut &[u8], length: usize) {
        *input = &input[length..];
        self.offset += length as u64;
    }

    /// Handles `byte`, which has just been consumed and is the first of a token.
    fn read_token(&mut self, byte: u8, on_event: &mut impl FnMut(Event)) {
        let is_in_object = self.containers.last().map(|open| open.is_object);
        match (self.state, is_in_object, byte) {
            (State::AfterValue, None, _) => {
                let all = (0..self.paths.count_paths()).fold(0, |set, index| set | 1 << index);
                self.start_value(all, byte, on_event);
            }
            (State::BeforeKey | State::AfterValue, Some(true), b'}')
            | (State::BeforeValue(_) | State::AfterValue, Some(false), b']') => {
                self.reported = self.containers.pop().and_then(|closed| closed.reported);
                self.end_value(false, on_event);
            }
            (State::AfterValue, Some(_), b',') => self.expect_entry(),
            (State::BeforeKey, _, b'"') => {
                self.text.clear();
                self.state = State::InKey;
            }
            (State::BeforeColon(paths), _, b':') => self.state = State::BeforeValue(paths),
            (State::BeforeValue(paths), ..) => self.start_value(paths, byte, on_event),
            _ => self.fail(),
        }
    }

    fn fail(&mut self) {
        let offset = self.offset - 1;
        self.state = State::Failed(SyntaxError { offset });
    }

    fn start_value(&mut self, paths: PathSet, byte: u8, on_event: &mut impl FnMut(Event)) {
        let (level, offset) = (self.containers.len(), self.offset - 1);
        let ending_here = self.filter_paths(paths, level, |step| step.is_none());
        let path_index = ending_here.trailing_zeros() as usize;
        self.reported = (ending_here != 0).then_some((path_index, offset));
        let continuing = paths & !ending_here;
        match byte {
            b'{' | b'[' if continuing != 0 => {
                self.containers.push(Container {
                    is_object: byte == b'{',
                    paths: continuing,
                    reported: self.reported,
                });
                self.expect_entry();
            }
            b'{' | b'[' => {
                self.state = State::Skipping {
                    depth: 1,
                    is_in_string: false,
                }
            }
            b'"' => {
                self.text.clear();
                self.state = State::InString;
            }
            _ if is_literal_byte(byte) => self.state = State::InLiteral,
            _ => return self.fail(),
        }
        if ending_here != 0 {
            on_event(Event::Start { path_index, offset });
        }
    }

    fn end_value(&mut self, is_string: bool, on_event: &mut impl FnMut(Event)) {
        self.state = State::AfterValue;
        let Some((path_index, start)) = self.reported.take() else {
            return;
        };
        let value = match is_string.then(|| self.decode_text()) {
            Some(Some(text)) => Value::String(text),
            Some(None) => Value::UnreadableString,
            None => Value::NotString,
        };
        on_event(Event::End {
            path_index,
            range: start..self.offset,
            value,
        });
    }

    /// Prepares for the next member or item of the innermost container.
    fn expect_entry(&mut self) {
        self.state = match self.containers.last() {
            Some(open) if open.is_object => State::BeforeKey,
            _ => State::BeforeValue(self.follow_step(|step| matches!(step, Step::Item))),
        };
    }

    fn read_key(&mut self, input: &mut &[u8]) {
        if !self.read_string(input, true) {
            return;
        }
        let unescaped = self.text.contains(&b'\\').then(|| self.decode_text());
        let key = match &unescaped {
            Some(decoded) => decoded.as_deref().map(str::as_bytes),
            None => self.text.strip_suffix(b"\""),
        };
        self.state = State::BeforeColon(self.follow_step(|step| match (step, key) {
            (Step::Key(expected), Some(key)) => key == expected.as_bytes(),
            (Step::KeyIgnoringCase(expected), Some(key)) => {
                key.eq_ignore_ascii_case(expected.as_bytes())
            }
            _ => false,
        }));
    }

    /// Returns the innermost container's paths whose next step satisfies `is_match`.
    fn follow_step(&self, is_match: impl Fn(Step<'_>) -> bool) -> PathSet {
        self.containers.last().map_or(0, |open| {
            let level = self.containers.len() - 1;
            self.filter_paths(open.paths, level, |step| step.is_some_and(&is_match))
        })
    }

    /// Returns those of `paths` whose step at `level` satisfies `is_kept`.
    fn filter_paths(
        &self,
        paths: PathSet,
        level: usize,
        is_kept: impl Fn(Option<Step<'_>>) -> bool,
    ) -> PathSet {
        (0..self.paths.count_paths())
            .filter(|&index| paths & 1 << index != 0 && is_kept(self.paths.get_step(index, level)))
            .fold(0, |set, index| set | 1 << index)
    }

    /// Consumes `input` through the string's closing quote, and returns whether that was reached.
    fn read_string(&mut self, input: &mut &[u8], keeps_text: bool) -> bool {
        let mut length = 0;
        let is_closed = loop {
            if self.is_escaped && length < input.len() {
                self.is_escaped = false;
                length += 1;
            }
            let Some(index) = memchr::memchr2(b'"', b'\\', &input[length..]) else {
                length = input.len();
                break false;
            };
            length += index + 1;
            if input[length - 1] == b'"' {
                break true;
            }
            self.is_escaped = true;
        };
        if keeps_text {
            let capacity = MAX_STRING_BYTES + 2 - self.text.len();
            self.text.extend_from_slice(&input[..length.min(capacity)]);
        }
        self.advance(input, length);
        is_closed
    }

    /// Decodes `text`, which has its closing quote but not its opening one.
    fn decode_text(&self) -> Option<String> {
        if self.text.len() > MAX_STRING_BYTES + 1 {
            return None;
        }
        serde_json::from_slice(&[b"\"", &self.text[..]].concat()).ok()
    }

    /// Consumes `input` through the bracket that brings `depth` to 0, and returns whether that was
    /// reached.
    fn skip_container(
        &mut self,
        input: &mut &[u8],
        mut depth: u64,
        mut is_in_string: bool,
    ) -> bool {
        while depth > 0
            && let Some(&byte) = input.first()
        {
            if is_in_string {
                is_in_string = !self.read_string(input, false);
                continue;
            }
            match byte {
                b'"' => is_in_string = true,
                b'{' | b'[' => depth += 1,
                b'}' | b']' => depth -= 1,
                _ => {}
            }
            self.advance(input, 1);
        }
        self.state = State::Skipping {
            depth,
            is_in_string,
        };
        depth == 0
    }
}

fn is_literal_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'+' | b'.')
}
