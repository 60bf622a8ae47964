//! The name of a sandbox.

use std::borrow::Borrow;
use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

const MAX_LENGTH: usize = 64;

/// Names a sandbox. It is safe as a file name, a URL segment and a CDI device name.
#[derive(
    Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema,
)]
#[serde(try_from = "String")]
#[schemars(extend("pattern" = "^[A-Za-z0-9]([A-Za-z0-9_.-]{0,62}[A-Za-z0-9])?$"))]
pub struct SandboxId(String);

#[derive(Debug, thiserror::Error)]
#[error(
    "an id is 1 to {MAX_LENGTH} letters, digits, `_`, `.` and `-`, and starts and ends with a \
     letter or digit"
)]
pub struct InvalidId;

impl SandboxId {
    /// An id that is the same for the same seed.
    pub fn derive_from(seed: &[u8]) -> Self {
        let digest = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, seed);
        let bytes = &digest.as_ref()[..6];
        Self(bytes.iter().map(|byte| format!("{byte:02x}")).collect())
    }

    pub fn random() -> Self {
        let mut seed = [0; 16];
        aws_lc_rs::rand::fill(&mut seed).expect("the system has a source of randomness");
        Self::derive_from(&seed)
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for SandboxId {
    type Error = InvalidId;

    fn try_from(text: String) -> Result<Self, InvalidId> {
        let is_alphanumeric = |c: char| c.is_ascii_alphanumeric();
        let valid = text.len() <= MAX_LENGTH
            && text.starts_with(is_alphanumeric)
            && text.ends_with(is_alphanumeric)
            && text
                .chars()
                .all(|c| is_alphanumeric(c) || "_.-".contains(c));
        valid.then_some(Self(text)).ok_or(InvalidId)
    }
}

impl FromStr for SandboxId {
    type Err = InvalidId;

    fn from_str(text: &str) -> Result<Self, InvalidId> {
        text.to_owned().try_into()
    }
}

impl Borrow<str> for SandboxId {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for SandboxId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use std::path::{Component, Path};

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn names_are_valid_and_paths_are_not() {
        for good in ["a", "web-1", "Alice_2.job", &"f".repeat(64)] {
            assert_eq!(good.parse::<SandboxId>().unwrap().as_str(), good);
        }
        let too_long = "f".repeat(65);
        for bad in [
            "", ".", "..", "../x", "a/b", "-a", "a-", "a b", "é", "a\n", &too_long,
        ] {
            assert!(bad.parse::<SandboxId>().is_err(), "{bad:?}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn valid_id_is_one_path_component(text in "[a./\\\\%_\\x00-]{0,5}") {
            if text.parse::<SandboxId>().is_ok() {
                let components: Vec<_> = Path::new(&text).components().collect();
                prop_assert_eq!(components, [Component::Normal(text.as_ref())]);
            }
        }

        #[test]
        fn derived_id_is_valid(seed: Vec<u8>) {
            prop_assert!(SandboxId::derive_from(&seed).as_str().parse::<SandboxId>().is_ok());
        }
    }
}
