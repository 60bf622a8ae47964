//! `interceptor presets`

use std::process::ExitCode;

use anyhow::Result;
use clap::builder::PossibleValuesParser;

use super::print;
use interceptor_proxy::policy::Preset;

/// List the built-in services and package registries, or print one.
#[derive(clap::Args)]
pub struct Args {
    /// The preset to print, as TOML.
    #[arg(value_parser = PossibleValuesParser::new(iter_presets().map(|preset| preset.name)), ignore_case = true)]
    name: Option<String>,

    #[command(flatten)]
    _engine: super::options::UnusedStateDir,
}

/// Prints the named preset, or lists all presets if no name is given.
pub fn run(args: Args) -> Result<ExitCode> {
    let name = args.name.unwrap_or_default();
    let text = match iter_presets().find(|preset| preset.name.eq_ignore_ascii_case(&name)) {
        Some(preset) => preset.toml.to_owned(),
        None => format!(
            "Services, for [service.NAME]:\n{}\nRegistries, for [allow] presets:\n{}",
            format_list(Preset::all()),
            format_list(Preset::list_registries())
        ),
    };
    print(text.trim_end())
}

/// Returns the service presets, then the registry presets.
pub(super) fn iter_presets() -> impl Iterator<Item = &'static Preset> {
    Preset::all().iter().chain(Preset::list_registries())
}

fn format_list(presets: &[Preset]) -> String {
    let lines = presets
        .iter()
        .map(|preset| format!("{:<24}{}\n", preset.name, preset.summary()));
    lines.collect()
}
