//! Finds parameters, such as `_method`, that make a framework use another method than the request's.

use http::header::CONTENT_TYPE;
use http::request::Parts;
use http::{Method, Uri};
use percent_encoding::percent_decode;

use super::head::{contains_ignore_case, is_same_header};
use super::permit::Permit;
use super::query;
use crate::base::json_stream::{PathReader, StaticPaths, Step};
use crate::base::refusal::{Reason, Refusal};

const PARAMETERS: [&str; 4] = [
    "_method",
    "$httpMethod",
    "_HttpMethod",
    "x-http-method-override",
];
static JSON_PATHS: [&[Step<'static>]; PARAMETERS.len()] = [
    &[Step::KeyIgnoringCase(PARAMETERS[0])],
    &[Step::KeyIgnoringCase(PARAMETERS[1])],
    &[Step::KeyIgnoringCase(PARAMETERS[2])],
    &[Step::KeyIgnoringCase(PARAMETERS[3])],
];
/// The headers from which servers take the name of a multipart field. Each has one `c`, its first byte.
const NAMING_HEADERS: [&[u8]; 2] = [b"content-disposition", b"content-id"];
/// Charsets in which a parameter's name has other bytes than in ASCII.
const OPAQUE_CHARSETS: [&str; 9] = [
    "utf-16", "utf16", "utf-32", "utf32", "utf-7", "utf7", "ucs", "ebcdic", "ibm",
];

/// Refuses the request if `has_parameter` is true for a parameter that overrides the method.
pub(crate) fn check_parameters(mut has_parameter: impl FnMut(&str) -> bool) -> Result<(), Refusal> {
    match PARAMETERS.into_iter().find(|name| has_parameter(name)) {
        Some(name) => {
            Err(Reason::MalformedRequest
                .with_message(format!("{name} overrides the request's method")))
        }
        None => Ok(()),
    }
}

/// Refuses `uri` if its query overrides the method.
pub(crate) fn check_query(uri: &Uri) -> Result<(), Refusal> {
    query::parse_parameters(uri).try_for_each(|parameter| {
        let mut name = Name::default();
        let written = &query::get_path_and_query(uri).as_bytes()[parameter.range];
        let written = written.iter().take_while(|byte| **byte != b'=');
        written.for_each(|byte| name.push(*byte));
        name.check()
    })
}

/// Refuses the URL-encoded `document` if it overrides the method.
pub(crate) fn check_form(document: &[u8]) -> Result<(), Refusal> {
    Form::default().push(document)
}

/// Returns whether `is_match` accepts a word that a server could take as the name of a field of the
/// multipart `document`.
pub(crate) fn has_multipart_name(
    document: &[u8],
    is_match: impl Fn(&[u8]) -> bool,
) -> Result<bool, Refusal> {
    let mut has_match = false;
    Multipart::default().push(document, &mut |word| {
        has_match |= is_match(&word.bytes[..word.length]);
        Ok(())
    })?;
    Ok(has_match)
}

/// The formats that some server could take a request's body for.
#[derive(Default)]
pub(crate) struct BodyFormats {
    pub is_form: bool,
    pub is_multipart: bool,
    pub is_json: bool,
    /// Whether a parameter's name could have other bytes than in ASCII.
    pub has_opaque_charset: bool,
}

impl BodyFormats {
    /// Returns the formats of the body after `head`.
    pub fn detect(head: &Parts) -> Self {
        let mut formats = Self::default();
        let headers = head.headers.iter();
        for (_, media_type) in headers.filter(|(name, _)| is_same_header(name, "content-type")) {
            let names_multipart = contains_ignore_case(media_type, "multipart/");
            // Rack reads the body as a form if it finds no media type, or no boundary.
            formats.is_form |= contains_ignore_case(media_type, "urlencoded")
                || !(media_type.as_bytes().first()).is_some_and(u8::is_ascii_alphabetic)
                || names_multipart && !has_boundary(media_type.as_bytes());
            formats.is_multipart |= names_multipart;
            formats.is_json |= contains_ignore_case(media_type, "json");
            formats.has_opaque_charset |= names_opaque_charset(media_type.as_bytes());
        }
        formats.is_form |= head.method == Method::POST && !head.headers.contains_key(CONTENT_TYPE);
        formats
    }
}

/// Searches a decoded request body, in every format that a server could take it for.
pub struct OverrideScanner {
    form: Option<Form>,
    multipart: Option<Multipart>,
    json: Option<PathReader<StaticPaths>>,
}

impl OverrideScanner {
    /// Returns the scanner for the body after `head`, or `None` if `permit` doesn't depend on the
    /// method or the body's media type has no parameters.
    pub fn for_body(permit: &Permit, head: &Parts) -> Result<Option<Box<Self>>, Refusal> {
        if !permit.depends_on_method {
            return Ok(None);
        }
        let BodyFormats {
            is_form,
            is_multipart,
            is_json,
            has_opaque_charset,
        } = BodyFormats::detect(head);
        if !(is_form || is_multipart || is_json) {
            return Ok(None);
        }
        if has_opaque_charset {
            return Err(Reason::MalformedRequest.with_message(
                "the request body's charset can't be checked for a method override; use UTF-8",
            ));
        }
        Ok(Some(Box::new(Self {
            form: is_form.then(Form::default),
            multipart: is_multipart.then(Multipart::default),
            json: is_json.then(|| PathReader::new(&JSON_PATHS[..])),
        })))
    }

    /// Reads the next bytes of the body. Fails no later than at the first byte of an override's value.
    pub fn push(&mut self, plain: &[u8]) -> Result<(), Refusal> {
        if let Some(form) = &mut self.form {
            form.push(plain)?;
        }
        if let Some(multipart) = &mut self.multipart {
            multipart.push(plain, &mut Name::check)?;
        }
        if let Some(json) = &mut self.json {
            let mut found = None;
            // A server finds no parameter in a body that isn't JSON, and gives its own error.
            json.push(plain, |event| found = Some(PARAMETERS[event.path_index()]))
                .ok();
            check_parameters(|name| found == Some(name))?;
        }
        Ok(())
    }
}

fn has_boundary(media_type: &[u8]) -> bool {
    let parsed = str::from_utf8(media_type).ok();
    let parsed = parsed.and_then(|text| text.parse::<mime::Mime>().ok());
    parsed.is_some_and(|parsed| {
        let boundary = parsed.get_param(mime::BOUNDARY);
        boundary.is_some_and(|value| value.as_str().starts_with(|first| !"\";,".contains(first)))
    })
}

fn names_opaque_charset(media_type: &[u8]) -> bool {
    let mut parameters = media_type.split(|byte| *byte == b';').skip(1);
    parameters.any(|parameter| {
        let parameter = String::from_utf8_lossy(parameter).to_ascii_lowercase();
        let parameter = parameter.replace('\\', "");
        parameter.trim_start().starts_with("charset")
            && OPAQUE_CHARSETS.iter().any(|name| parameter.contains(name))
    })
}

/// The start of a percent-encoded parameter name, without the prefix that frameworks drop.
struct Name {
    bytes: [u8; Self::CAPACITY],
    length: usize,
}

impl Default for Name {
    fn default() -> Self {
        Self {
            bytes: [0; Self::CAPACITY],
            length: 0,
        }
    }
}

impl Name {
    /// Holds the longest of [`PARAMETERS`] and one more character, all percent-encoded.
    const CAPACITY: usize = 72;

    fn push(&mut self, byte: u8) {
        if self.is_full() {
            return;
        }
        self.bytes[self.length] = if byte == b'+' { b' ' } else { byte };
        self.length += 1;
        // PHP drops leading spaces, and Rack leading brackets, however many there are.
        if self.length <= 3 && self.decode().all(is_padding) {
            self.length = 0;
        }
    }

    fn is_full(&self) -> bool {
        self.length == Self::CAPACITY
    }

    fn decode(&self) -> impl Iterator<Item = u8> {
        percent_decode(&self.bytes[..self.length])
    }

    /// PHP ends a name at a NUL and reads `.` as `_`. `name[]` is a list under `name`.
    fn check(&self) -> Result<(), Refusal> {
        check_parameters(|parameter| {
            self.decode()
                .take_while(|byte| *byte != 0 && !is_padding(*byte))
                .map(|byte| {
                    if byte == b'.' {
                        b'_'
                    } else {
                        byte.to_ascii_lowercase()
                    }
                })
                .eq(parameter.bytes().map(|byte| byte.to_ascii_lowercase()))
        })
    }
}

fn is_padding(byte: u8) -> bool {
    byte.is_ascii_whitespace() || matches!(byte, b'[' | b']')
}

/// Reads `application/x-www-form-urlencoded`. Like the query, it is split at `;` too.
#[derive(Default)]
struct Form {
    name: Name,
    is_in_value: bool,
}

impl Form {
    fn push(&mut self, mut input: &[u8]) -> Result<(), Refusal> {
        loop {
            if self.is_in_value {
                let Some(index) = memchr::memchr2(b'&', b';', input) else {
                    return Ok(());
                };
                input = &input[index..];
            }
            match input.split_off_first() {
                None => return Ok(()),
                Some(b'&' | b';') => (self.name.length, self.is_in_value) = (0, false),
                Some(b'=') => self.end_name()?,
                Some(&byte) => {
                    self.name.push(byte);
                    if self.name.is_full() {
                        self.end_name()?;
                    }
                }
            }
        }
    }

    fn end_name(&mut self) -> Result<(), Refusal> {
        self.is_in_value = true;
        self.name.check()
    }
}

/// Reads multipart bodies. Servers disagree about boundaries and quoting, so this relies on neither:
/// it checks each word from one of [`NAMING_HEADERS`] to the next empty line.
#[derive(Default)]
struct Multipart {
    /// How many bytes of each of [`NAMING_HEADERS`] have just been read.
    matched_lengths: [usize; 2],
    is_in_headers: bool,
    last_bytes: [u8; 4],
    word: Name,
}

impl Multipart {
    fn push(
        &mut self,
        mut input: &[u8],
        check_word: &mut impl FnMut(&Name) -> Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        loop {
            if !self.is_in_headers && self.matched_lengths == [0; 2] {
                input = &input[memchr::memchr2(b'c', b'C', input).unwrap_or(input.len())..];
            }
            match input.split_off_first() {
                None => return Ok(()),
                Some(&byte) if self.is_in_headers => self.read_header_byte(byte, check_word)?,
                Some(&byte) => self.match_header_name(byte.to_ascii_lowercase()),
            }
        }
    }

    fn match_header_name(&mut self, byte: u8) {
        for (length, header) in self.matched_lengths.iter_mut().zip(NAMING_HEADERS) {
            *length = if header[*length] == byte {
                *length + 1
            } else {
                usize::from(header[0] == byte)
            };
            self.is_in_headers |= *length == header.len();
        }
        if self.is_in_headers {
            (self.matched_lengths, self.last_bytes, self.word.length) = ([0; 2], [0; 4], 0);
        }
    }

    fn read_header_byte(
        &mut self,
        byte: u8,
        check_word: &mut impl FnMut(&Name) -> Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        self.last_bytes.rotate_left(1);
        self.last_bytes[3] = byte;
        self.is_in_headers = self.last_bytes != *b"\r\n\r\n";
        match byte {
            b'\\' => {}
            // PHP joins a line that has no colon to the previous one.
            b'\r' | b'\n' => check_word(&self.word)?,
            b';' | b'=' | b':' | b'"' | b'\'' | b' ' | b'\t' => {
                check_word(&self.word)?;
                self.check_not_continued()?;
                self.word.length = 0;
            }
            _ => self.word.push(byte),
        }
        Ok(())
    }

    fn check_not_continued(&self) -> Result<(), Refusal> {
        let start = self.word.bytes[..self.word.length].get(..6);
        if start.is_some_and(|start| start.eq_ignore_ascii_case(b"name*0")) {
            return Err(Reason::MalformedRequest.with_message(
                "a multipart field name in sections (name*0) can't be checked for a method override",
            ));
        }
        Ok(())
    }
}
