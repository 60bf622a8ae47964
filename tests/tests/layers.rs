//! Checks the order of modules that `docs/architecture.md` documents.

use std::fs;
use std::path::{Path, PathBuf};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

/// Returns the modules of each row of the table for `source_directory`.
fn read_layers(source_directory: &str) -> Vec<Vec<String>> {
    let page = fs::read_to_string(format!("{ROOT}/docs/architecture.md")).unwrap();
    let (_, table) = page
        .split_once(&format!("| In `{source_directory}`"))
        .unwrap();
    let rows = table
        .lines()
        .skip(2)
        .take_while(|line| line.starts_with('|'));
    let parse_names = |cell: &str| {
        cell.split('`')
            .skip(1)
            .step_by(2)
            .map(str::to_owned)
            .collect()
    };
    rows.map(|row| parse_names(row.split('|').nth(1).unwrap()))
        .collect()
}

fn list_sources(module: &Path) -> Vec<PathBuf> {
    match fs::read_dir(module) {
        Ok(entries) => entries
            .flat_map(|it| list_sources(&it.unwrap().path()))
            .collect(),
        Err(_) if module.is_file() => vec![module.to_owned()],
        Err(_) => vec![module.with_extension("rs")],
    }
}

#[test]
fn no_module_imports_a_higher_layer() {
    for source_directory in ["interceptor/src", "interceptor/proxy/src"] {
        let layers = read_layers(source_directory);
        assert!(layers.len() > 5, "{source_directory}");
        for (index, layer) in layers.iter().enumerate() {
            let modules = layer
                .iter()
                .map(|name| Path::new(ROOT).join(source_directory).join(name));
            for path in modules.flat_map(|module| list_sources(&module)) {
                let source = fs::read(&path).unwrap();
                let source = String::from_utf8_lossy(&source);
                let code: String = source
                    .lines()
                    .filter(|it| !it.trim().starts_with("//"))
                    .collect();
                for higher in layers[..index].iter().flatten() {
                    let import = format!("crate::{higher}::");
                    assert!(!code.contains(&import), "{} has {import}", path.display());
                }
            }
        }
    }
}
