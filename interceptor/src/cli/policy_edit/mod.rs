//! Adds entries to the lists of a policy's text, and keeps its comments and layout.

mod addition;
mod list;
#[cfg(test)]
mod tests;

use std::path::Path;

use anyhow::{Context, Result, bail};
use toml_edit::{Array, DocumentMut, InlineTable, Item, Table, TableLike, Value};

pub use self::addition::Addition;
use self::list::{append_value, convert_to_array};
use crate::invoking_user::find_home_directory;
use crate::supervisor::ValidatedPolicy;
use interceptor_proxy::base::host::{Address, HostPattern};
use interceptor_proxy::policy::Document;

/// Returns `text`, the valid policy at `path`, with `additions`, and the policy that it then is.
pub fn edit_policy(
    text: &str,
    path: &Path,
    additions: &[Addition],
) -> Result<(String, ValidatedPolicy)> {
    // The parser's message quotes the line, which may have a secret.
    let mut document =
        (text.parse::<DocumentMut>().ok()).context("the policy is not valid TOML")?;
    let mut is_changed = false;
    for addition in additions {
        is_changed |= apply_addition(&mut document, addition)?;
    }
    let edited = match is_changed {
        false => text.to_owned(),
        true if text.contains("\r\n") => {
            (document.to_string().replace("\r\n", "\n")).replace('\n', "\r\n")
        }
        true => document.to_string(),
    };
    let home = find_home_directory();
    let policy = Document::read(edited.as_bytes(), path, home.as_deref())
        .and_then(|document| Ok(ValidatedPolicy::new(&document)?));
    let policy = match is_changed {
        true => policy.context("the policy would be invalid")?,
        false => policy?,
    };
    Ok((edited, policy))
}

/// Returns whether `document` has changed.
fn apply_addition(document: &mut DocumentMut, addition: &Addition) -> Result<bool> {
    match addition {
        Addition::Host { address, route } => add_host(
            get_allow_list(document, "hosts")?,
            address,
            route.as_deref(),
        ),
        Addition::Tcp(endpoint) => add_string(get_allow_list(document, "tcp")?, endpoint),
        Addition::Preset(name) => add_string(get_allow_list(document, "presets")?, name),
        Addition::Service {
            service,
            key,
            value,
        } => {
            let table = (document
                .get_mut("service")
                .and_then(Item::as_table_like_mut))
            .and_then(|services| services.get_mut(service)?.as_table_like_mut())
            .with_context(|| format!("the policy has no service {service}"))?;
            match key.as_str() {
                addition::ROUTES_KEY => match get_route_list(table) {
                    Some(list) => add_string(list, value),
                    None => bail!(
                        "the service {service} has no {key}, and a new list would refuse every \
                         other route; edit the file"
                    ),
                },
                key => add_string(table.entry(key).or_insert(create_empty_list()), value),
            }
        }
    }
}

fn create_empty_list() -> Item {
    toml_edit::value(Array::new())
}

/// Returns the list `key` of `[allow]`. Creates the table and the list if they are missing.
fn get_allow_list<'d>(document: &'d mut DocumentMut, key: &str) -> Result<&'d mut Item> {
    if !document.contains_key("allow") {
        // The file's last comments would otherwise move below the new table.
        let comments = document.trailing().as_str().unwrap_or_default().trim_end();
        let prefix = match (comments, document.is_empty()) {
            ("", true) => String::new(),
            ("", false) => "\n".into(),
            (comments, _) => format!("{comments}\n\n"),
        };
        let mut table = Table::new();
        table.decor_mut().set_prefix(prefix);
        document.set_trailing("");
        document.insert("allow", Item::Table(table));
    }
    let table = (document["allow"].as_table_like_mut()).context("allow is not a table")?;
    Ok(table.entry(key).or_insert(create_empty_list()))
}

fn add_string(list: &mut Item, entry: &str) -> Result<bool> {
    let array = convert_to_array(list)?;
    let is_new = array.iter().all(|value| value.as_str() != Some(entry));
    if is_new {
        append_value(array, entry.into());
    }
    Ok(is_new)
}

/// Adds `route` to `routes.allow` in `table`. A table without that list allows every route, and a
/// new list would deny all others.
fn add_route(table: &mut dyn TableLike, route: &str) -> Result<bool> {
    get_route_list(table).map_or(Ok(false), |list| add_string(list, route))
}

fn get_route_list(table: &mut dyn TableLike) -> Option<&mut Item> {
    table
        .get_mut("routes")?
        .as_table_like_mut()?
        .get_mut("allow")
}

/// Adds `address` to the list `hosts`, for `route` or else for every request.
fn add_host(hosts: &mut Item, address: &str, route: Option<&str>) -> Result<bool> {
    let target: Address<HostPattern> = address.parse().context("invalid host")?;
    // An entry of its own would replace the routes of a wildcard, its denials included.
    let applies = |listed: &Address<HostPattern>| {
        let is_match = matches!(&target.host, HostPattern::Exact(it) if listed.host.matches(it));
        listed.port == target.port && (listed.host == target.host || is_match)
    };
    let entries = list_host_entries(hosts)?.into_iter();
    let entries = entries.filter(|(listed, _)| applies(listed));
    match (entries.min_by_key(|it| it.0.host.specificity_rank()), route) {
        (None, _) => {}
        (Some((_, None)), _) => return Ok(false),
        (Some((listed, Some(table))), Some(route)) if listed == target => {
            return add_route(table, route);
        }
        (Some((_, Some(table))), Some(route)) => {
            return add_route(
                table,
                &route.replacen(" /", &format!(" {}/", target.host), 1),
            );
        }
        (Some((listed, Some(table))), None) if table.contains_key("routes") => bail!(
            "the policy limits {listed} to its `routes`; add a route with --line, or edit the file"
        ),
        (Some(_), None) => return Ok(false),
    }
    let mut entry = InlineTable::from_iter([("host", address)]);
    if let Some(route) = route {
        let mut routes = InlineTable::from_iter([("allow", Array::from_iter([route]))]);
        routes.set_dotted(true);
        entry.insert("routes", routes.into());
    }
    match (hosts, route) {
        (Item::ArrayOfTables(tables), _) => tables.push(entry.into_table()),
        (hosts, Some(_)) => append_value(convert_to_array(hosts)?, entry.into()),
        (hosts, None) => append_value(convert_to_array(hosts)?, address.into()),
    }
    Ok(true)
}

/// The address of an entry of `allow.hosts`, and its table unless it is a string.
type HostEntry<'d> = (Address<HostPattern>, Option<&'d mut dyn TableLike>);

fn list_host_entries(hosts: &mut Item) -> Result<Vec<HostEntry<'_>>> {
    fn from_table(table: &mut dyn TableLike) -> Option<HostEntry<'_>> {
        Some((table.get("host")?.as_str()?.parse().ok()?, Some(table)))
    }
    if let Item::ArrayOfTables(tables) = hosts {
        return Ok(tables.iter_mut().filter_map(|it| from_table(it)).collect());
    }
    let entries = convert_to_array(hosts)?.iter_mut();
    let entries = entries.filter_map(|value| match value {
        Value::InlineTable(table) => from_table(table),
        value => Some((value.as_str()?.parse().ok()?, None)),
    });
    Ok(entries.collect())
}
