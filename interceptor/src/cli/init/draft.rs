//! Generates the text of a first policy, and the commands that use it.

use anyhow::{Context, Result};

use super::agent::{AGENTS, Agent};
use super::project::{Project, Remote};
use crate::cli::tool_lookup::{
    find_executable, format_mount_line, list_required_files, suggest_mounts,
};
use crate::isolation::is_in_system_directory;
use interceptor_proxy::policy::{Policy, Preset};

const HEADER: &str = "\
# The policy of `interceptor run`: what a command in this project may reach, and with which tokens.
# Everything else is refused. `interceptor check interceptor.toml URL` explains a request.
# `sudo interceptor allow HOST` adds a host, also to a command that is running.
";
const SECRET_NAME_SUFFIXES: [&str; 4] = ["_KEY", "_PASSWORD", "_SECRET", "_TOKEN"];

/// A generated policy.
#[derive(Default)]
pub struct Draft {
    /// The policy file's text.
    pub toml: String,
    /// The lines that describe it, each with its line break.
    pub summary: Vec<String>,
    /// The shell commands to run next.
    pub next_commands: Vec<String>,
    /// How to answer each agent's login prompt.
    pub login_hints: Vec<&'static str>,
    /// The environment variables that its token sources read.
    token_variables: Vec<String>,
}

/// A service preset, and where the user keeps its token.
struct ServiceCandidate {
    name: &'static str,
    /// The variables in which its clients expect the token.
    variables: Vec<String>,
    token: TokenLocation,
}

/// Ends the name of a preset's variant for a subscription's token.
const SUBSCRIPTION_SUFFIX: &str = "-subscription";

enum TokenLocation {
    Dotenv { file: &'static str, key: String },
    Environment(String),
    Missing,
}

impl Draft {
    /// Generates the policy for `project`, which includes the presets in `requested`.
    pub fn new(project: &Project, requested: &[String]) -> Result<Self> {
        let is_requested = |name: &str| requested.iter().any(|it| it == name);
        let candidates = Preset::all().iter();
        let candidates = candidates.map(|preset| ServiceCandidate::new(preset, project));
        let mut candidates = candidates.collect::<Result<Vec<_>>>()?;
        remove_unused_alternative(&mut candidates, is_requested);
        let agents = select_agents(project, &candidates, is_requested);

        let mut draft = Self {
            toml: HEADER.to_owned(),
            login_hints: agents.iter().map(|agent| agent.login_hint).collect(),
            ..Self::default()
        };
        for service in &candidates {
            let agent = agents.iter().find(|agent| service.serves(agent));
            let remote = project.remote.as_ref();
            let remote = remote.filter(|remote| remote.service == service.name);
            // A token that is only in the environment may belong to another project.
            let is_detected = match service.token {
                TokenLocation::Dotenv { .. } => true,
                TokenLocation::Environment(_) => remote.is_some(),
                TokenLocation::Missing => false,
            };
            let table = service.format_table(agent.copied(), remote);
            if is_detected || is_requested(service.name) || agent.is_some() {
                draft.add_service(service, &table);
            } else if remote.is_some() {
                draft.add_example("To fetch and push, set this token and uncomment:", &table);
            }
        }
        draft.add_unknown_secrets(project, &candidates);
        let registries = Preset::list_registries().iter().map(|preset| preset.name);
        let registries =
            registries.filter(|it| is_requested(it) || project.registries.contains(it));
        draft.add_allow_table(&Vec::from_iter(registries), &agents);
        draft.add_run_table(project, &agents);
        draft.add_run_commands(&agents);
        Ok(draft)
    }

    fn add_summary_line(&mut self, label: &str, text: &str) {
        self.summary.push(format!("  {label:<12} {text}\n"));
    }

    fn add_service(&mut self, service: &ServiceCandidate, table: &str) {
        self.toml += &format!("\n{table}");
        let source = match &service.token {
            TokenLocation::Dotenv { file, key } => format!("{key} in {file}"),
            TokenLocation::Environment(_) | TokenLocation::Missing => {
                let variable = service.get_token_variable();
                if matches!(service.token, TokenLocation::Missing) {
                    self.next_commands.push(format!("export {variable}=..."));
                }
                self.token_variables.push(variable.to_owned());
                format!("${variable}")
            }
        };
        self.add_summary_line(service.name, &format!("with the token from {source}"));
    }

    /// Appends `description` and `table` as comments.
    fn add_example(&mut self, description: &str, table: &str) {
        self.toml += &format!("\n# {description}\n");
        self.toml
            .extend(table.lines().map(|line| format!("# {line}\n")));
    }

    /// Adds an example table for the `.env` variables that look like secrets and have no service.
    fn add_unknown_secrets(&mut self, project: &Project, candidates: &[ServiceCandidate]) {
        let is_protected = |name: &String| {
            let mut tokens = candidates.iter().map(|service| &service.token);
            tokens.any(|token| matches!(token, TokenLocation::Dotenv { key, .. } if key == name))
        };
        let mut names = Vec::new();
        for (key, file) in &project.dotenv_variables {
            let mut suffixes = SECRET_NAME_SUFFIXES.iter();
            let stem = suffixes.find_map(|suffix| key.strip_suffix(suffix));
            if stem.is_none() || is_protected(key) {
                continue;
            }
            let table = format!(
                "[service.{}]\nhosts = [\"api.example.com\"]\ninject = \"bearer\"\n\
                 env = \"{key}\"\ntoken = {{ dotenv = \"{file}\", key = \"{key}\" }}",
                key.to_ascii_lowercase()
            );
            let description =
                format!("The sandbox can read {key}. To protect it, set its host and uncomment:");
            self.add_example(&description, &table);
            names.push(key.as_str());
        }
        if !names.is_empty() {
            let text = format!("{}: see the comments in the policy", names.join(", "));
            self.add_summary_line("unprotected", &text);
        }
    }

    fn add_allow_table(&mut self, registries: &[&str], agents: &[&Agent]) {
        self.toml += &format!(
            "\n[allow]\n\
             # Package registries, for downloads only. `interceptor presets` lists the others.\n\
             presets = {registries:?}\n\
             # Hosts that are reachable with no token.\n{}\
             # A port of this machine, such as a database's.\n\
             # tcp = [\"localhost:5432\"]\n",
            format_array(
                "hosts",
                agents.iter().flat_map(|agent| agent.hosts),
                ToString::to_string
            )
        );
        if !registries.is_empty() {
            self.add_summary_line("downloads", &registries.join(", "));
        }
    }

    fn add_run_table(&mut self, project: &Project, agents: &[&Agent]) {
        let search_path = &project.search_path;
        let mut files = Vec::new();
        for agent in agents {
            match find_executable(agent.program.as_ref(), search_path) {
                Some(executable) => files.extend(list_required_files(&executable, search_path)),
                None => self.add_summary_line(agent.program, "is not on PATH: install it first"),
            }
        }
        let working_directory = std::env::current_dir().ok();
        files.retain(|file| {
            !is_in_system_directory(file)
                && !working_directory.iter().any(|it| file.starts_with(it))
        });
        let home = project.home.as_deref().unwrap_or("/nonexistent".as_ref());
        self.toml += &format!(
            "\n[run]\n\
             # Keeps the sandbox's own home directory between runs. It is never your real one.\n\
             persist_home = true\n\
             # What the sandbox sees, apart from this directory and the system's.\n{}\n\
             # Variables to set or to pass on.\n{}\
             # Ports of the sandbox to publish on this machine's 127.0.0.1.\n\
             # publish = [3000]\n",
            format_mount_line(&suggest_mounts(&files, home), home),
            format_array("env", agents.iter().flat_map(|agent| agent.env), |entry| {
                format!("{entry:?}")
            })
        );
    }

    fn add_run_commands(&mut self, agents: &[&Agent]) {
        let mut prefix = "sudo ".to_owned();
        if !self.token_variables.is_empty() {
            prefix += &format!("--preserve-env={} ", self.token_variables.join(","));
        }
        let commands = agents
            .iter()
            .map(|it| [&[it.program], (it.list_arguments)()].concat());
        let commands = commands.chain(agents.is_empty().then(|| vec!["bash"]));
        self.next_commands.extend(
            commands.map(|words| format!("{prefix}interceptor run -- {}", words.join(" "))),
        );
    }
}

impl ServiceCandidate {
    fn new(preset: &Preset, project: &Project) -> Result<Self> {
        let name = preset.name;
        let policy: Policy = format!("service.{name}.token.env = 'TOKEN'").parse()?;
        let service = policy.services.into_iter().next();
        let variables = service.context("a preset defines one service")?.env;
        let in_dotenv = variables.iter().find_map(|key| {
            let (file, key) = (project.dotenv_variables.get(key)?, key.clone());
            Some(TokenLocation::Dotenv { file, key })
        });
        let is_set = |name: &&String| std::env::var_os(name).is_some_and(|it| !it.is_empty());
        let in_environment = variables.iter().find(is_set).cloned();
        let token = in_dotenv.or(in_environment.map(TokenLocation::Environment));
        Ok(Self {
            name,
            variables,
            token: token.unwrap_or(TokenLocation::Missing),
        })
    }

    /// Returns whether this is the model service of `agent`.
    fn serves(&self, agent: &Agent) -> bool {
        self.name.trim_end_matches(SUBSCRIPTION_SUFFIX) == agent.service
    }

    fn get_token_variable(&self) -> &str {
        match &self.token {
            TokenLocation::Dotenv { key: name, .. } | TokenLocation::Environment(name) => name,
            TokenLocation::Missing => &self.variables[0],
        }
    }

    /// Returns the service's table, limited to the routes of `agent` or `remote` if one is given.
    fn format_table(&self, agent: Option<&Agent>, remote: Option<&Remote>) -> String {
        let variable = self.get_token_variable();
        let token = match &self.token {
            TokenLocation::Dotenv { file, .. } => format!("dotenv = {file:?}, key = {variable:?}"),
            _ => format!("env = {variable:?}"),
        };
        let mut table = format!("[service.{}]\ntoken = {{ {token} }}\n", self.name);
        let routes = if let Some(agent) = agent {
            table += "# The agent sends its tools' output to the model, placeholders included.\n\
                      inert_placeholders = true\n";
            agent.routes.iter().map(ToString::to_string).collect()
        } else if let Some(remote) = remote {
            table += "# This repository only. GraphQL is refused, because it reaches all others.\n";
            list_repository_routes(remote)
        } else {
            return table + "# To make it read-only:\n# routes.allow = [\"GET /**\"]\n";
        };
        let routes = routes.iter().map(|route| format!("    {route:?},\n"));
        format!("{table}routes.allow = [\n{}]\n", String::from_iter(routes))
    }
}

/// Keeps one of each preset and its subscription variant, which have the same host and fields.
/// It keeps the variant if that is requested, or if only that has a token.
fn remove_unused_alternative(
    candidates: &mut Vec<ServiceCandidate>,
    is_requested: impl Fn(&str) -> bool,
) {
    let get_priority = |name: &str| {
        let has_token = |it: &ServiceCandidate| !matches!(it.token, TokenLocation::Missing);
        (
            is_requested(name),
            candidates.iter().any(|it| it.name == name && has_token(it)),
        )
    };
    let unused = Vec::from_iter(candidates.iter().filter_map(|variant| {
        let base = variant.name.strip_suffix(SUBSCRIPTION_SUFFIX)?;
        let prefers_variant = get_priority(variant.name) > get_priority(base);
        Some(if prefers_variant { base } else { variant.name })
    }));
    candidates.retain(|it| !unused.contains(&it.name));
}

/// Returns the requested agents. By default, returns the installed agents that have a token, or
/// else the first installed one.
fn select_agents(
    project: &Project,
    services: &[ServiceCandidate],
    is_requested: impl Fn(&str) -> bool,
) -> Vec<&'static Agent> {
    let mut agents = Vec::from_iter(AGENTS.iter().filter(|agent| is_requested(agent.program)));
    if agents.is_empty() {
        let is_installed = |agent: &&Agent| {
            find_executable(agent.program.as_ref(), &project.search_path).is_some()
        };
        let has_token = |agent: &&Agent| {
            let mut services = services.iter();
            services.any(|it| it.serves(agent) && !matches!(it.token, TokenLocation::Missing))
        };
        agents.extend(AGENTS.iter().filter(is_installed).filter(has_token));
        if agents.is_empty() {
            agents.extend(AGENTS.iter().find(is_installed));
        }
    }
    agents
}

fn list_repository_routes(Remote { service, path }: &Remote) -> Vec<String> {
    let mut routes = vec![format!("GET|POST {service}.com/{path}.git/**")];
    routes.extend([
        format!("GET {service}.com/{path}/info/refs"),
        format!("POST {service}.com/{path}/git-*-pack"),
    ]);
    if *service == "github" {
        routes.extend([
            format!("GET api.github.com/repos/{path}/**"),
            format!("POST api.github.com/repos/{path}/pulls"),
            format!("POST api.github.com/repos/{path}/issues/*/comments"),
        ]);
    } else {
        let project = path.replace('/', "%2F");
        routes.extend([
            format!("GET /api/v4/projects/{project}/**"),
            format!("POST /api/v4/projects/{project}/merge_requests"),
        ]);
    }
    routes
}

/// Returns the TOML array `key`, with a comment line before each of `entries`.
fn format_array<'a>(
    key: &str,
    entries: impl Iterator<Item = &'a (&'a str, &'a str)>,
    format_value: fn(&str) -> String,
) -> String {
    let lines =
        entries.map(|(value, comment)| format!("\n    # {comment}\n    {},", format_value(value)));
    let lines = String::from_iter(lines);
    let line_break = if lines.is_empty() { "" } else { "\n" };
    format!("{key} = [{lines}{line_break}]\n")
}
