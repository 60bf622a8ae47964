//! Rejects duplicate keys, which JSON parsers resolve silently and in different ways.

use std::collections::BTreeSet;
use std::fmt;

use serde::de::{self, Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};

use super::case::case_fold;
use super::scheduler::count_blocking_step;

/// Returns whether a case-insensitive server treats `key` and `other` as one key.
pub(crate) fn is_same_key(key: &str, other: &str) -> bool {
    count_blocking_step();
    case_fold(key).eq(case_fold(other))
}

/// Any JSON value in which no object, at any depth, has one key twice.
pub struct UniqueKeys<const IGNORES_CASE: bool>;

impl<'t, const IGNORES_CASE: bool> Deserialize<'t> for UniqueKeys<IGNORES_CASE> {
    fn deserialize<D: Deserializer<'t>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self)
    }
}

macro_rules! accept_scalars {
    ($($method:ident($($scalar:ty)?)),*) => {
        $(fn $method<E>(self $(, _: $scalar)?) -> Result<Self, E> {
            Ok(self)
        })*
    };
}

impl<'t, const IGNORES_CASE: bool> Visitor<'t> for UniqueKeys<IGNORES_CASE> {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("JSON")
    }

    accept_scalars!(
        visit_unit(),
        visit_bool(bool),
        visit_i64(i64),
        visit_u64(u64),
        visit_f64(f64),
        visit_str(&str)
    );

    fn visit_seq<A: SeqAccess<'t>>(self, mut items: A) -> Result<Self, A::Error> {
        while items.next_element::<Self>()?.is_some() {
            count_blocking_step();
        }
        Ok(self)
    }

    fn visit_map<A: MapAccess<'t>>(self, mut map: A) -> Result<Self, A::Error> {
        // A hash table would stall the thread each time that it grows.
        let mut seen = BTreeSet::new();
        while let Some((mut key, Self)) = map.next_entry::<String, Self>()? {
            count_blocking_step();
            if IGNORES_CASE && key.is_ascii() {
                key.make_ascii_lowercase();
            } else if IGNORES_CASE {
                key = case_fold(&key).collect();
            }
            if !seen.insert(key) {
                return Err(de::Error::custom(match IGNORES_CASE {
                    true => "two keys are the same, or differ only in case,",
                    false => "two keys are the same",
                }));
            }
        }
        // Freeing many keys takes time too.
        seen.into_iter().for_each(|_| count_blocking_step());
        Ok(self)
    }
}
