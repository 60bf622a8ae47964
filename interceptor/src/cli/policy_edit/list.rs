//! Appends to a TOML array in the layout that it has.

use anyhow::{Context, Result};
use toml_edit::{Array, Item, RawString, Value};

/// Returns `item` as an array. A single value, which a policy accepts for a list, is wrapped.
pub(super) fn convert_to_array(item: &mut Item) -> Result<&mut Array> {
    if let Some(value) = item.as_value_mut().filter(|value| !value.is_array()) {
        let mut array = Array::new();
        *array.decor_mut() = value.decor().clone();
        array.push_formatted(value.clone().decorated("", ""));
        *value = array.into();
    }
    item.as_array_mut()
        .context("the key is a table; write it as a list, or edit the file")
}

/// Appends `value` to `array`, on a line of its own if the array spans lines. A comment stays on
/// the line that it is on.
pub(super) fn append_value(array: &mut Array, value: Value) {
    let get_text = |raw: Option<&RawString>| raw.and_then(RawString::as_str).map(str::to_owned);
    let (mut ending, mut indentation) = (String::new(), "    ".to_owned());
    if let Some(last) = array.iter_mut().last() {
        let decor = last.decor_mut();
        let prefix = get_text(decor.prefix()).unwrap_or_default();
        if let Some((_, last_indentation)) = prefix.rsplit_once('\n') {
            indentation = last_indentation.into();
        }
        ending = get_text(decor.suffix()).unwrap_or_default();
        decor.set_suffix("");
    }
    ending.extend(get_text(Some(array.trailing())));
    let (prefix, trailing) = match ending.rsplit_once('\n') {
        Some((comments, rest)) => {
            array.set_trailing_comma(true);
            (format!("{comments}\n{indentation}"), format!("\n{rest}"))
        }
        None if array.is_empty() => (String::new(), String::new()),
        None => (" ".into(), ending),
    };
    array.push_formatted(value.decorated(prefix, ""));
    array.set_trailing(trailing);
}
