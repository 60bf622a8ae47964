//! Copies a JSON response as it arrives, and replaces chosen values in it, in bounded memory.

use std::ops::Range;

use zeroize::Zeroizing;

use super::json_stream::{Event, PathList, PathReader};
use super::refusal::{Reason, Refusal};

/// The longest value that can be withheld, in bytes as written.
pub const MAX_WITHHELD_BYTES: usize = 2 * 1024 * 1024;

/// Withholds the value at each of its paths until that value ends, so that it can be replaced.
pub struct JsonRewriter<P> {
    reader: PathReader<P>,
    /// The values of the paths below this index are reported, but not withheld.
    streamed_path_count: usize,
    /// The input from `output_offset` on that earlier calls have withheld.
    withheld: Zeroizing<Vec<u8>>,
    /// The input before this offset has been written.
    output_offset: u64,
    /// The offset of the outermost withheld value that has not ended.
    open_value_offset: Option<u64>,
    edits: Edits,
}

/// The replacements that have not been written yet.
#[derive(Default)]
pub struct Edits(Vec<(Range<u64>, String)>);

impl Edits {
    /// Replaces the value at `range` with the JSON string `text`. The value must be withheld, or
    /// inside a withheld value, that is open or has just ended. Ranges must not overlap.
    pub fn replace_string(&mut self, range: Range<u64>, text: &str) {
        (self.0).push((range, serde_json::Value::from(text).to_string()));
    }
}

/// Returns the refusal of a response that could hold a credential, and has the fault `cause`.
pub fn refuse_unreadable_response(cause: impl std::fmt::Display) -> Refusal {
    Reason::UpstreamUnreachable.with_message(format!(
        "the response was withheld, because it could hold a credential and can't be read: {cause}"
    ))
}

impl<P: PathList> JsonRewriter<P> {
    /// Returns a rewriter that withholds the values at all of `paths`.
    pub fn new(paths: P) -> Self {
        Self::with_streamed_paths(paths, 0)
    }

    /// Like [`Self::new`], but the values at the first `streamed_path_count` paths are only
    /// reported. They may have any size, and can't be replaced.
    pub fn with_streamed_paths(paths: P, streamed_path_count: usize) -> Self {
        Self {
            reader: PathReader::new(paths),
            streamed_path_count,
            withheld: Zeroizing::default(),
            output_offset: 0,
            open_value_offset: None,
            edits: Edits::default(),
        }
    }

    /// Reads `input`, calls `on_event` in document order, and appends the finished part of the
    /// document to `output`. After an error it has appended nothing, and must not be used again.
    pub fn push(
        &mut self,
        input: &[u8],
        output: &mut Vec<u8>,
        mut on_event: impl FnMut(Event, &mut Edits) -> Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        let (mut result, mut longest_value) = (Ok(()), 0);
        let parsed = self.reader.push(input, |event| {
            match &event {
                _ if event.path_index() < self.streamed_path_count => {}
                Event::Start { offset, .. } => _ = self.open_value_offset.get_or_insert(*offset),
                Event::End { range, .. } => {
                    longest_value = longest_value.max(range.end - range.start);
                    self.open_value_offset.take_if(|it| *it == range.start);
                }
            }
            if result.is_ok() {
                result = on_event(event, &mut self.edits);
            }
        });
        result?;
        parsed.map_err(refuse_unreadable_response)?;
        let input_end = self.output_offset + (self.withheld.len() + input.len()) as u64;
        let output_end = self.open_value_offset.unwrap_or(input_end);
        if longest_value.max(input_end - output_end) > MAX_WITHHELD_BYTES as u64 {
            return Err(refuse_unreadable_response(format_args!(
                "a value is longer than {MAX_WITHHELD_BYTES} bytes"
            )));
        }
        self.write_output(input, output_end, output);
        Ok(())
    }

    /// Writes the input before `output_end` with its edits, and withholds the rest.
    fn write_output(&mut self, input: &[u8], output_end: u64, output: &mut Vec<u8>) {
        let is_continued = !self.withheld.is_empty();
        if is_continued {
            self.withheld.extend_from_slice(input);
        }
        let text = if is_continued { &self.withheld } else { input };
        let to_index = |offset: u64| (offset - self.output_offset) as usize;
        self.edits.0.sort_unstable_by_key(|(range, _)| range.start);
        let edit_count = (self.edits.0).partition_point(|(range, _)| range.end <= output_end);
        let mut index = 0;
        for (range, replacement) in self.edits.0.drain(..edit_count) {
            output.extend_from_slice(&text[index..to_index(range.start)]);
            output.extend_from_slice(replacement.as_bytes());
            index = to_index(range.end);
        }
        let end_index = to_index(output_end);
        output.extend_from_slice(&text[index..end_index]);
        if is_continued {
            self.withheld.drain(..end_index);
        } else {
            self.withheld.extend_from_slice(&input[end_index..]);
        }
        self.output_offset = output_end;
    }

    /// Returns how many bytes of the input are withheld.
    pub fn buffered_bytes(&self) -> usize {
        self.withheld.len()
    }

    /// Fails if the input has ended inside a withheld value.
    pub fn finish(&self) -> Result<(), Refusal> {
        match self.open_value_offset {
            Some(_) => Err(refuse_unreadable_response("it ends inside a value")),
            None => Ok(()),
        }
    }
}
