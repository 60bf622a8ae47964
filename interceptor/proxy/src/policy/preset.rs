//! Built-in definitions of services and of package registries. Each is a policy file in `presets/`.

/// A built-in definition of a service or of a package registry.
pub struct Preset {
    /// The name that selects the preset, in lower case.
    pub name: &'static str,
    /// The text of the preset's file.
    pub toml: &'static str,
}

macro_rules! presets {
    ($directory:literal: $($name:literal),*) => {
        [$(Preset {
            name: $name,
            toml: include_str!(concat!("../../../", $directory, "/", $name, ".toml")),
        }),*]
    };
}

static PRESETS: [Preset; 12] = presets![
    "presets":
    "anthropic",
    "anthropic-subscription",
    "gemini",
    "github",
    "gitlab",
    "google",
    "huggingface",
    "linear",
    "notion",
    "openai",
    "slack",
    "stripe"
];

static REGISTRY_PRESETS: [Preset; 9] = presets![
    "presets/allow":
    "apt",
    "conda-forge",
    "crates",
    "github-downloads",
    "go",
    "maven",
    "npm",
    "pypi",
    "rubygems"
];

impl Preset {
    /// Returns every preset that `[allow] presets` accepts, sorted by name.
    pub fn list_registries() -> &'static [Self] {
        &REGISTRY_PRESETS
    }

    /// Returns the registry preset called `name`, ignoring case.
    pub fn find_registry(name: &str) -> Option<&'static Self> {
        let mut presets = REGISTRY_PRESETS.iter();
        presets.find(|preset| preset.name.eq_ignore_ascii_case(name))
    }

    /// Returns every service preset, sorted by name.
    pub fn all() -> &'static [Self] {
        &PRESETS
    }

    /// Returns the name of every service preset.
    pub fn list_names() -> Vec<&'static str> {
        PRESETS.iter().map(|preset| preset.name).collect()
    }

    /// Returns the service preset called `name`, ignoring case.
    pub fn find_by_name(name: &str) -> Option<&'static Self> {
        let mut presets = PRESETS.iter();
        presets.find(|preset| preset.name.eq_ignore_ascii_case(name))
    }

    /// Returns the description in the first line of the preset's file.
    pub fn summary(&self) -> &'static str {
        let first_line = self.toml.lines().next().unwrap_or_default();
        first_line.trim_start_matches("# ")
    }
}
