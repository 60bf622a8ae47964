//! Generates bodies. The sequence is seeded, so every run has the same inputs.

use std::ops::Range;

/// Source code and prose inside a JSON string, as an agent sends them to a model.
pub const PROMPT: &[&str] = &[
    "The parser returns early when the header is missing, so the caller retries. ",
    "Please review the following change and explain the failure in step @. ",
    r"def load_@(path):\n    with open(path) as file:\n        return file.read()\n\n",
    r#"logger.info(\"processed %d of %d\", done, @)\n"#,
    "See https://docs.example.org/guide?topic=a%2Fb&page=@ for details. ",
    r"caf\u00e9 \u2014 r\u00e9sum\u00e9 \ud83d\ude80 ",
    "naïve 日本語 ",
];
/// SQL inside a JSON string.
pub const SQL: &[&str] = &[
    "insert into telemetry.readings (sensor, taken_at, value) values ",
    "('probe-@', '2026-03-09 11:42:07', @.25), ",
    "left join fleet.vehicles v on v.depot_key = d.key and v.mileage > @ ",
    "qualify row_number() over (partition by depot_key order by taken_at desc) = 1 ",
    "group by all having count(*) >= @ ",
];
const RECORDS: &[&str] = &[
    r#"{"id":@,"state":"open","title":"Timeout in the nightly export","labels":["bug","p2"]},"#,
    r#"{"id":@,"url":"https://tracker.example.net/v3/tickets/@","assignee":null},"#,
    r#"{"id":@,"updated":"2026-02-17T08:30:12Z","locked":false,"score":0.@},"#,
    r#"["probe-@","1773056527.000000000","@.25","Malmö"],"#,
    r#"{"id":@,"body":"It fails with \"broken pipe\".\nThe log is attached."},"#,
];

/// A SplitMix64 generator.
#[derive(Default)]
pub struct Generator(u64);

impl Generator {
    /// Returns a number in `range`.
    pub fn pick_number(&mut self, range: Range<usize>) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        range.start + (mixed ^ (mixed >> 31)) as usize % range.len()
    }

    /// Concatenates random `fragments` up to a length in `sizes`, with a number for each `@`.
    pub fn generate_text(&mut self, fragments: &[&str], sizes: Range<usize>) -> String {
        let (size, mut text) = (self.pick_number(sizes), String::new());
        while text.len() < size {
            let fragment = fragments[self.pick_number(0..fragments.len())];
            text += &fragment.replace('@', &self.pick_number(1..90_000).to_string());
        }
        text
    }

    /// Returns a JSON object with a list of records, whose length is about one of `sizes`.
    pub fn generate_json(&mut self, sizes: Range<usize>) -> String {
        let records = self.generate_text(RECORDS, sizes);
        format!(r#"{{"data":[{records}{{}}],"next":null}}"#)
    }

    /// Returns incompressible bytes, with a length in `sizes`.
    pub fn generate_binary(&mut self, sizes: Range<usize>) -> Vec<u8> {
        let size = self.pick_number(sizes);
        let mut bytes = Vec::new();
        while bytes.len() < size {
            bytes.extend_from_slice(&self.pick_number(0..usize::MAX).to_le_bytes());
        }
        bytes.truncate(size);
        bytes
    }
}
