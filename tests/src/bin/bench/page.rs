//! Updates the results table in `docs/performance.md`, one scenario at a time.

use anyhow::{Context, Result};

use crate::report::TABLE_HEADER;

const BEGIN: &str = "<!-- Written by `cargo xtask bench --write-docs`. -->\n";
const END: &str = "<!-- End of the results. -->\n";

/// Returns `page` with `lines` in place of the rows of their scenario, in the order of
/// `scenario_names`. The other rows stay only if they were measured on the same `machine`.
pub fn replace_rows(
    page: &str,
    machine: &str,
    scenario_names: &[String],
    lines: &[String],
) -> Result<String> {
    let describe_error = || format!("the page lacks the marker {BEGIN:?} or {END:?}");
    let (before, rest) = page.split_once(BEGIN).with_context(describe_error)?;
    let (old_table, after) = rest.split_once(END).with_context(describe_error)?;
    let caption = format!("Measured on {machine}.");
    let is_same_machine = old_table.lines().any(|line| line == caption);

    let mut table = TABLE_HEADER.to_owned();
    for name in scenario_names {
        let prefix = format!("| `{name}` |");
        let is_of_scenario = |line: &&str| line.starts_with(&prefix);
        let mut rows = Vec::from_iter(lines.iter().map(String::as_str).filter(is_of_scenario));
        if rows.is_empty() && is_same_machine {
            rows.extend(old_table.lines().filter(is_of_scenario));
        }
        table.extend(rows.into_iter().flat_map(|row| [row, "\n"]));
    }
    Ok(format!(
        "{before}{BEGIN}\n{caption}\n\n{table}\n{END}{after}"
    ))
}

#[test]
fn replace_rows_keeps_other_scenarios_of_same_machine() {
    let names = ["first", "second"].map(String::from);
    let update = |page: &str, machine, line: &str| {
        replace_rows(page, machine, &names, &[line.to_owned()]).unwrap()
    };
    let page = include_str!("../../../../docs/performance.md");
    let page = update(page, "one core", "| `second` | 1 |");
    let page = update(&page, "one core", "| `first` | 2 |");
    let page = update(&page, "one core", "| `second` | 3 |");
    let expected = format!("{TABLE_HEADER}| `first` | 2 |\n| `second` | 3 |\n\n{END}");
    assert!(
        page.contains(&expected) && page.contains("## Method"),
        "{page}"
    );

    let page = update(&page, "two cores", "| `second` | 4 |");
    assert!(page.contains(&format!("{TABLE_HEADER}| `second` | 4 |\n\n{END}")));
}
