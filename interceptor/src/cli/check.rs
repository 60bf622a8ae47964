//! `interceptor check`

pub(super) mod ineffective;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use http::{Method, Uri};

use super::print;
use interceptor_proxy::base::refusal::Refusal;
use interceptor_proxy::policy::{Account, Policy, ServiceKind, TokenSource, read_env_token};
use interceptor_proxy::service::postgres::{SessionExplanation, explain_session};
use interceptor_proxy::service::{Authorizer, explain_request};

/// Apart from 1, which means that the policy or the arguments are wrong.
const REFUSED: u8 = 3;

/// Validate a policy, or explain what it does with a request. Sends nothing.
#[derive(clap::Args)]
#[command(
    override_usage = "interceptor check [--policy] <FILE> [[METHOD] URL]",
    after_help = "Exits with 1 if the policy is invalid, and with 3 if it refuses the request."
)]
pub struct Args {
    /// The policy file. It may also be given as the first argument.
    #[arg(long, value_name = "FILE", required_unless_present = "words")]
    policy: Option<PathBuf>,

    /// A request to explain, such as: POST https://api.github.com/user/keys
    #[arg(value_name = "REQUEST")]
    words: Vec<String>,

    #[command(flatten)]
    _engine: super::options::UnusedStateDir,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let mut words = args.words.iter().map(String::as_str);
    let path = args.policy.or_else(|| words.next().map(PathBuf::from));
    let path = path.context("name a policy file")?;
    let policy = crate::policy_file::load_policy(&path)?;
    let (lines, status) = match words.collect::<Vec<_>>()[..] {
        [] => {
            warn_of_missing_inputs(&policy);
            for warning in ineffective::list_warnings(&policy) {
                eprintln!("warning: {warning}");
            }
            let mut lines = vec![("valid", path.display().to_string())];
            lines.extend(summarise(&policy).filter(|(_, text)| !text.is_empty()));
            if lines.len() == 1 {
                lines.push(("permits", "nothing".to_owned()));
            }
            (lines, ExitCode::SUCCESS)
        }
        [url] if url.contains(['.', '/', ':']) => explain(policy, "GET", url)?,
        [method, url] => explain(policy, method, url)?,
        _ => bail!("a request is a method and a URL, such as: GET https://api.github.com/user"),
    };
    let lines = lines.iter().filter(|(_, text)| !text.is_empty());
    let lines: Vec<_> = lines
        .map(|(label, text)| format!("{label:<11}{text}"))
        .collect();
    print(&lines.join("\n"))?;
    Ok(status)
}

type Line = (&'static str, String);

fn summarise(policy: &Policy) -> impl Iterator<Item = Line> {
    let services = policy.services.iter().map(|service| {
        let hosts = match &service.kind {
            ServiceKind::Aws(aws) => aws.describe_destinations(),
            ServiceKind::Http(http) => list(&http.hosts),
            ServiceKind::Postgres(postgres) => postgres.describe_server(),
            ServiceKind::Snowflake(snowflake) => match &snowflake.account {
                Some(account) => account.host().to_string(),
                None => "the account that the broker names".to_owned(),
            },
        };
        let (name, variables) = (&service.name, list(&service.env));
        (
            "service",
            format!("{name}: {hosts}; placeholder in {variables}"),
        )
    });
    let allow = &policy.allow;
    let hosts = allow.hosts.iter().map(|host| match host.port {
        Some(port) => format!("{}:{port}", host.pattern),
        None => host.pattern.to_string(),
    });
    let tcp = allow
        .tcp
        .iter()
        .map(|it| format!("{}:{}", it.host, it.port));
    services.chain([
        ("hosts", list(hosts)),
        ("tcp", list(tcp)),
        ("inbound", list(&allow.inbound)),
    ])
}

/// Only warnings, since a policy is often checked away from the host that has its tokens.
fn warn_of_missing_inputs(policy: &Policy) {
    let mut missing = Vec::new();
    for service in &policy.services {
        let name = &service.name;
        if let TokenSource::Env(variable) = &service.token {
            missing.extend(
                read_env_token(variable)
                    .err()
                    .map(|it| format!("service.{name}: {it}")),
            );
        }
        let files = [
            service.token.list_secret_files(),
            service.token.list_trusted_files(),
        ]
        .concat();
        if files
            .iter()
            .any(|file| matches!(file.try_exists(), Ok(false)))
        {
            missing.push(format!(
                "service.{name}: a file that `token` names doesn't exist"
            ));
        }
    }
    if policy
        .upstream
        .ca_file
        .as_ref()
        .is_some_and(|file| !file.exists())
    {
        missing.push("upstream.ca_file: the file doesn't exist".to_owned());
    }
    for warning in missing {
        eprintln!("warning: {warning}");
    }
}

fn explain(mut policy: Policy, method: &str, url: &str) -> Result<(Vec<Line>, ExitCode)> {
    if let Some(result) = explain_session(&policy, url) {
        return Ok(result.map_or_else(describe_refusal, describe_session));
    }
    let method = method.to_ascii_uppercase().parse::<Method>();
    let method = method.context("put the method first, as in: GET https://api.github.com/user")?;
    let scheme = if url.contains("://") { "" } else { "https://" };
    let url: Uri = format!("{scheme}{url}")
        .parse()
        .context("can't read the URL")?;
    let assumption = assume_account(&mut policy, &url).unwrap_or_default();
    Ok(
        match explain_request(&Authorizer::offline(policy)?, &method, &url) {
            Ok(passed) => {
                let credential = match passed.injects_at {
                    Some(field) => format!("set at {field}, if the placeholder is there"),
                    None => "none is added".to_owned(),
                };
                let lines = vec![
                    ("allowed", format!("to {}", passed.upstream)),
                    ("service", passed.service.unwrap_or_default()),
                    ("rule", passed.rule),
                    ("credential", credential),
                    ("if", assumption),
                ];
                (lines, ExitCode::SUCCESS)
            }
            Err(refusal) => describe_refusal(refusal),
        },
    )
}

fn describe_refusal(refusal: Refusal) -> (Vec<Line>, ExitCode) {
    let lines = vec![
        ("refused", refusal.reason.to_string()),
        ("because", refusal.message.into()),
        ("to allow", refusal.remedy.unwrap_or_default().into()),
    ];
    (lines, REFUSED.into())
}

fn describe_session(session: SessionExplanation) -> (Vec<Line>, ExitCode) {
    let (user, database) = (&session.target.user, &session.target.database);
    let mut lines = vec![
        ("allowed", format!("to {}", session.target.endpoint)),
        ("service", session.service),
        ("rule", format!("user {user:?}, database {database:?}")),
        (
            "credential",
            "the engine logs in, if the password is the placeholder".to_owned(),
        ),
    ];
    if session.depends_on_token {
        let condition = "the token gives the same host, user and database";
        lines.push(("if", condition.to_owned()));
    }
    (lines, ExitCode::SUCCESS)
}

/// No broker is asked, so one that names the account is taken to name the URL's.
fn assume_account(policy: &mut Policy, url: &Uri) -> Option<String> {
    let account = Account::from_host(&url.host()?.parse().ok()?)?;
    let mut kinds = policy.services.iter_mut().map(|service| &mut service.kind);
    let unnamed = kinds.find_map(|kind| match kind {
        ServiceKind::Snowflake(settings) if settings.account.is_none() => Some(settings),
        _ => None,
    })?;
    let account = unnamed.account.insert(account).identifier();
    Some(format!("the broker names the account {account}"))
}

fn list(items: impl IntoIterator<Item: ToString>) -> String {
    let items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    items.join(", ")
}
