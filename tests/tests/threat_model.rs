//! Checks that each row of the threat model names tests, and that those tests run.

use std::collections::HashSet;
use std::fs;
use std::path::Path;

/// Returns the text of all Rust files below `directory`.
fn read_sources(directory: &Path) -> String {
    let paths = fs::read_dir(directory)
        .unwrap()
        .map(|entry| entry.unwrap().path());
    paths
        .map(|path| match path.extension() {
            _ if path.is_dir() => read_sources(&path),
            Some(extension) if extension == "rs" => fs::read_to_string(path).unwrap(),
            _ => String::new(),
        })
        .collect()
}

/// Returns the names of the functions in `source` that have a test attribute and no `#[ignore]`.
fn find_enabled_tests(source: &str) -> HashSet<&str> {
    let mut names = HashSet::new();
    let (mut is_test, mut is_ignored) = (false, false);
    for line in source.lines().map(str::trim) {
        is_test |= line == "#[test]" || line.starts_with("#[tokio::test");
        is_ignored |= line.starts_with("#[ignore");
        if let Some(signature) = line.trim_start_matches("async ").strip_prefix("fn ") {
            if is_test && !is_ignored {
                names.extend(signature.split('(').next());
            }
            (is_test, is_ignored) = (false, false);
        }
    }
    names
}

/// Returns the body rows of the tables in `page` whose last column is "Tests".
fn find_attack_rows(page: &str) -> impl Iterator<Item = &str> {
    let tables = page.split("| Tests |\n").skip(1);
    tables.flat_map(|table| table.lines().skip(1).take_while(|row| row.starts_with('|')))
}

#[test]
fn threat_model_rows_name_enabled_tests() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
    let source = read_sources(&root.join("interceptor")) + &read_sources(&root.join("tests"));
    let enabled_tests = find_enabled_tests(&source);
    let page = fs::read_to_string(root.join("docs/threat-model.md")).unwrap();
    let rows = Vec::from_iter(find_attack_rows(&page));
    assert!(!rows.is_empty());
    for row in rows {
        let last_cell = row.trim_end().rsplit('|').nth(1).unwrap();
        let names = Vec::from_iter(last_cell.split('`').skip(1).step_by(2));
        assert!(!names.is_empty(), "this row names no test: {row}");
        for name in names {
            assert!(
                enabled_tests.contains(name),
                "`{name}` is not an enabled test"
            );
        }
    }
}

#[test]
fn find_enabled_tests_skips_helpers_comments_and_ignored_tests() {
    let source = [
        "#[test]\nfn plain() {}",
        "fn helper() {}",
        "// #[test]\n// fn commented() {}",
        "#[test]\n#[ignore = \"slow\"]\nfn ignored() {}",
        "#[tokio::test(start_paused = true)]\nasync fn asynchronous() {}",
    ]
    .join("\n");
    assert_eq!(
        find_enabled_tests(&source),
        HashSet::from(["plain", "asynchronous"])
    );
}
