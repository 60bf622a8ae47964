//! Applies a [`SealPlan`] to a response, as it arrives.

use std::fmt::Display;

use http::header::{CONTENT_TYPE, SET_COOKIE};
use http::response::Parts;
use http::{HeaderName, HeaderValue};
use zeroize::Zeroizing;

use super::plan::{SealPlan, Target};
use super::sealer::{Destination, Sealer};
use crate::authz::IssuedSecret;
use crate::authz::head::contains_ignore_case;
use crate::base::json_rewriter::{JsonRewriter, refuse_unreadable_response};
use crate::base::json_stream::{Event, MAX_STRING_BYTES, PathList, Step, Value};
use crate::base::refusal::Refusal;
use crate::policy::SealField;

/// The most that is buffered of a body that isn't JSON.
const MAX_FORM_BYTES: usize = 64 * 1024;
/// The limit of [`JsonRewriter`].
const MAX_JSON_PATH_COUNT: usize = 64;
const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

/// Seals one response.
pub(crate) struct SealHandler {
    /// After the head, only those that are fields of the body.
    targets: Vec<Target>,
    sealer: Sealer,
    is_success: bool,
    has_form_type: bool,
    body: BodyState,
}

enum BodyState {
    /// Only whitespace has been read, or the body isn't JSON.
    Buffered(Zeroizing<Vec<u8>>),
    Json {
        rewriter: JsonRewriter<JsonPaths>,
        offset: u64,
        /// Whether the current value is `null`, `true` or `false`.
        is_literal: bool,
    },
}

/// The path of each target, in order.
struct JsonPaths(Vec<Vec<String>>);

impl PathList for JsonPaths {
    fn count_paths(&self) -> usize {
        self.0.len()
    }

    fn get_step(&self, path_index: usize, level: usize) -> Option<Step<'_>> {
        Some(match self.0[path_index].get(level)?.as_str() {
            SealField::ANY_ITEM => Step::Item,
            key => Step::KeyIgnoringCase(key),
        })
    }
}

impl Target {
    fn get_json_path(&self) -> Option<&Vec<String>> {
        match self.field.as_deref()? {
            SealField::Json(path) => Some(path),
            _ => None,
        }
    }

    /// Returns the refusal of a response in which this can't be sealed because of `cause`.
    fn refuse_response(&self, cause: impl Display) -> Refusal {
        let refusal = refuse_unreadable_response(cause).permanent();
        match self.is_default {
            true => refusal.with_remedy(format!("[service.{}] seal = []", self.service_name)),
            false => refusal,
        }
    }
}

impl SealHandler {
    pub fn new(plan: SealPlan) -> Self {
        Self {
            targets: plan.targets,
            sealer: Sealer::new(plan.sent),
            is_success: false,
            has_form_type: false,
            body: BodyState::Buffered(Zeroizing::default()),
        }
    }

    /// Seals the headers of `head`. Returns whether the body must be read too.
    pub fn process_head(
        &mut self,
        head: &mut Parts,
        secrets: &mut Vec<IssuedSecret>,
    ) -> Result<bool, Refusal> {
        for (name, value) in &mut head.headers {
            if let Some(sealed) = self.seal_header(name, value, secrets)? {
                *value = HeaderValue::try_from(sealed).map_err(refuse_unreadable_response)?;
            }
        }
        let has_type = |word| {
            let mut media_types = head.headers.get_all(CONTENT_TYPE).iter();
            media_types.any(|value| contains_ignore_case(value, word))
        };
        self.is_success = head.status.is_success();
        self.has_form_type = has_type("x-www-form-urlencoded");
        // An error page, which a gateway may have written, is relayed as it is.
        let is_sealed = |it: &Target| self.is_success || !it.is_default && has_type("json");
        (self.targets).retain(|it| it.get_json_path().is_some() && is_sealed(it));
        if self.targets.len() > MAX_JSON_PATH_COUNT {
            let cause = format!("`seal` has more than {MAX_JSON_PATH_COUNT} JSON fields for it");
            return Err(refuse_unreadable_response(cause).permanent());
        }
        Ok(!self.targets.is_empty())
    }

    /// Returns the value that replaces that of the header `name`, if any.
    fn seal_header(
        &mut self,
        name: &HeaderName,
        value: &HeaderValue,
        secrets: &mut Vec<IssuedSecret>,
    ) -> Result<Option<String>, Refusal> {
        if name == SET_COOKIE {
            return self.seal_cookie(value, secrets);
        }
        let find_target = |parameter: Option<&str>| {
            self.targets.iter().find(|target| {
                matches!(target.field.as_deref(), Some(SealField::Header { name: other, query })
                    if other == name && query.as_deref() == parameter)
            })
        };
        let first_target = self.targets.iter().find(|target| {
            matches!(target.field.as_deref(), Some(SealField::Header { name: other, .. }) if other == name)
        });
        let Some(first_target) = first_target else {
            return Ok(None);
        };
        let text = str::from_utf8(value.as_bytes())
            .map_err(|_| first_target.refuse_response(format!("the {name} header isn't UTF-8")))?;
        if let Some(target) = find_target(None) {
            let mut destination = Destination {
                target,
                cookie_name: "",
                secrets,
            };
            return Ok(self.sealer.seal_value(text, &mut destination));
        }
        // The query and the fragment can each have the parameter.
        let (url, fragment) = text.split_at(text.find('#').unwrap_or(text.len()));
        let (path, query) = url.split_at(url.find('?').unwrap_or(url.len()));
        let mut sealed = path.to_owned();
        for (delimiter, parameters) in [query, fragment]
            .iter()
            .flat_map(|it| it.split_at_checked(1))
        {
            sealed += delimiter;
            sealed +=
                &(self.sealer).seal_parameters(parameters, |it| find_target(Some(it)), secrets);
        }
        Ok(Some(sealed))
    }

    fn seal_cookie(
        &mut self,
        header: &HeaderValue,
        secrets: &mut Vec<IssuedSecret>,
    ) -> Result<Option<String>, Refusal> {
        let text = String::from_utf8_lossy(header.as_bytes());
        let (pair, attributes) = text.split_at(text.find(';').unwrap_or(text.len()));
        let (name, value) = pair.split_once('=').unwrap_or(("", pair));
        let (name, value) = (name.trim(), value.trim());
        let is_http_only = attributes.split(';').any(|attribute| {
            let attribute_name = attribute.split('=').next().unwrap_or_default();
            attribute_name.trim().eq_ignore_ascii_case("HttpOnly")
        });
        let target = self.targets.iter().find(|it| match it.field.as_deref() {
            Some(SealField::Cookie(expected)) => expected.eq_ignore_ascii_case(name),
            Some(_) => false,
            None => is_http_only,
        });
        let Some(target) = target else {
            return Ok(None);
        };
        if str::from_utf8(header.as_bytes()).is_err() {
            return Err(target.refuse_response("a cookie isn't UTF-8"));
        }
        let mut destination = Destination {
            target,
            cookie_name: name,
            secrets,
        };
        let handle = self.sealer.seal_secret(value, &mut destination);
        Ok(handle.map(|handle| format!("{name}={handle}{attributes}")))
    }

    /// Reads the next `decoded` bytes of the body.
    pub fn process_chunk(
        &mut self,
        decoded: &[u8],
        output: &mut Vec<u8>,
        secrets: &mut Vec<IssuedSecret>,
    ) -> Result<(), Refusal> {
        let BodyState::Buffered(buffer) = &mut self.body else {
            return self.process_json(decoded, output, secrets);
        };
        buffer.extend_from_slice(decoded);
        let text = buffer.strip_prefix(BYTE_ORDER_MARK).unwrap_or(buffer);
        if !matches!(text.trim_ascii_start(), [b'{' | b'[', ..]) {
            return match buffer.len() > MAX_FORM_BYTES {
                true => Err(self.refuse_format()),
                false => Ok(()),
            };
        }
        let start = std::mem::take(buffer);
        let paths = self.targets.iter().filter_map(Target::get_json_path);
        self.body = BodyState::Json {
            rewriter: JsonRewriter::new(JsonPaths(paths.cloned().collect())),
            offset: 0,
            is_literal: false,
        };
        self.process_json(&start, output, secrets)
    }

    fn process_json(
        &mut self,
        input: &[u8],
        output: &mut Vec<u8>,
        secrets: &mut Vec<IssuedSecret>,
    ) -> Result<(), Refusal> {
        let BodyState::Json {
            rewriter,
            offset: input_offset,
            is_literal,
        } = &mut self.body
        else {
            unreachable!("the caller sets the state");
        };
        let result = rewriter.push(input, output, |event, edits| {
            let target = &self.targets[event.path_index()];
            match event {
                Event::Start { offset, .. } => {
                    *is_literal = b"ntf".contains(&input[(offset - *input_offset) as usize]);
                }
                Event::End { value, range, .. } => match value {
                    Value::String(text) => {
                        let mut destination = Destination {
                            target,
                            cookie_name: "",
                            secrets,
                        };
                        let text = Zeroizing::new(text);
                        if let Some(sealed) = self.sealer.seal_value(&text, &mut destination) {
                            edits.replace_string(range, &sealed);
                        }
                    }
                    Value::NotString if *is_literal && range.end - range.start <= 5 => {}
                    Value::NotString | Value::UnreadableString => {
                        let path = target.get_json_path().map(|it| it.join("."));
                        return Err(target.refuse_response(format_args!(
                            "{} isn't a string of at most {MAX_STRING_BYTES} bytes",
                            path.unwrap_or_default()
                        )));
                    }
                },
            }
            Ok(())
        });
        *input_offset += input.len() as u64;
        result.map_err(Refusal::permanent)
    }

    /// Handles the end of the body.
    pub fn finish(
        &mut self,
        output: &mut Vec<u8>,
        secrets: &mut Vec<IssuedSecret>,
    ) -> Result<(), Refusal> {
        let buffer = match &self.body {
            BodyState::Json { rewriter, .. } => return rewriter.finish(),
            BodyState::Buffered(buffer) => buffer,
        };
        if !self.is_success || matches!(buffer.trim_ascii(), b"" | b"null" | b"true" | b"false") {
            output.extend_from_slice(buffer);
            return Ok(());
        }
        let find_target = |name: &str| {
            self.targets.iter().find(|target| {
                matches!(target.get_json_path().map(Vec::as_slice), Some([key]) if key.eq_ignore_ascii_case(name))
            })
        };
        // Some token endpoints return a form, with any media type. The sandbox can ask for XML too.
        let form = str::from_utf8(buffer.trim_ascii()).ok().filter(|text| {
            let mut names = text.split('&').map(|pair| pair.split('=').next());
            text.bytes()
                .all(|it| it.is_ascii_graphic() && !b"<\"".contains(&it))
                && (self.has_form_type || names.any(|name| name.and_then(find_target).is_some()))
        });
        let is_flat = |target: &Target| target.get_json_path().is_some_and(|it| it.len() == 1);
        let form = form.filter(|_| self.targets.iter().all(is_flat));
        let form = form.ok_or_else(|| self.refuse_format())?;
        let sealed = (self.sealer).seal_parameters(form, find_target, secrets);
        output.extend_from_slice(sealed.as_bytes());
        Ok(())
    }

    fn refuse_format(&self) -> Refusal {
        self.targets[0].refuse_response("it is neither JSON nor a form")
    }

    /// Returns the size of the withheld input, and of the copies of the request.
    pub fn buffered_bytes(&self) -> usize {
        self.sealer.retained_bytes()
            + match &self.body {
                BodyState::Buffered(buffer) => buffer.len(),
                BodyState::Json { rewriter, .. } => rewriter.buffered_bytes(),
            }
    }
}
