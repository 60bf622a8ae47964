//! Finds the text fields of an AWS response, which is XML or JSON.

use std::ops::Range;

use zeroize::Zeroizing;

use super::aws_keys::AwsKeys;

/// One text field. It has no `Debug`, because it may hold a key.
pub struct Field {
    /// The value's range in the response, without its tags or quotes.
    pub range: Range<usize>,
    /// JSON escapes are decoded. XML entities are not, because no key needs one.
    pub value: Zeroizing<String>,
}

/// The keys in a response.
pub struct IssuedKeys {
    /// The result of [`AwsKeys::to_token`].
    pub token: Zeroizing<String>,
    /// The ranges of the access key ID, the secret access key and the session token.
    pub ranges: [Range<usize>; 3],
}

/// Returns each text field of `response` that is called `name` in any letter case, at any depth.
pub fn find_fields(response: &str, name: &str) -> Vec<Field> {
    let is_xml = response
        .trim_start_matches('\u{feff}')
        .trim_start()
        .starts_with('<');
    let (open, close) = if is_xml { ('<', '>') } else { ('"', '"') };
    let fields = response.match_indices(open).filter_map(|(index, _)| {
        let (found_name, rest) = response[index + 1..].split_at_checked(name.len())?;
        let rest = (rest.strip_prefix(close)).filter(|_| found_name.eq_ignore_ascii_case(name))?;
        if is_xml {
            let (start, text) = (response.len() - rest.len(), &rest[..rest.find('<')?]);
            return Some(Field {
                range: start..start + text.len(),
                value: text.trim().to_owned().into(),
            });
        }
        let rest = rest.trim_start().strip_prefix(':')?.trim_start();
        let mut values = serde_json::Deserializer::from_str(rest).into_iter::<String>();
        let (value, start) = (values.next()?.ok()?, response.len() - rest.len());
        Some(Field {
            range: start + 1..start + values.byte_offset() - 1,
            value: value.into(),
        })
    });
    fields.collect()
}

/// Returns the keys in `response`, or `None` if it has no secret part. Fails unless they are
/// exactly one complete set.
pub fn find_keys(response: &str) -> Result<Option<IssuedKeys>, &'static str> {
    let [ids, mut secrets, other_secrets, tokens] = [
        "AccessKeyId",
        "SecretAccessKey",
        "SecretKey",
        "SessionToken",
    ]
    .map(|name| find_fields(response, name));
    secrets.extend(other_secrets);
    if secrets.is_empty() && tokens.is_empty() {
        return Ok(None);
    }
    let ([id], [secret], [session_token]) = (&ids[..], &secrets[..], &tokens[..]) else {
        return Err("it doesn't have exactly one set of temporary keys");
    };
    let keys = AwsKeys {
        access_key_id: &id.value,
        secret_access_key: &secret.value,
        session_token: Some(&session_token.value),
    };
    Ok(Some(IssuedKeys {
        token: keys
            .to_token()
            .ok_or("a key is empty, or isn't visible ASCII")?,
        ranges: [id, secret, session_token].map(|field| field.range.clone()),
    }))
}
