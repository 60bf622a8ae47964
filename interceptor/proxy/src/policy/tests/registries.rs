use super::*;

/// Asserts each line of `table`, which has an expected verdict and a request, against `allow.hosts`.
#[track_caller]
fn assert_host_verdicts(policy: &Policy, table: &str) {
    for line in table.lines() {
        let (expected, request) = line.trim().split_once(' ').unwrap();
        let host = request.trim().split([' ', '/']).nth(1).unwrap();
        let mut entries = policy.allow.hosts.iter();
        let entry = entries.find(|entry| entry.pattern.matches(&host.parse().unwrap()));
        let verdict = entry.map_or("absent", |entry| {
            evaluate_request(&entry.routes, request.trim())
        });
        assert_eq!(verdict, expected, "{request}");
    }
}

#[test]
fn registry_presets_allow_downloads_only() {
    let names = Vec::from_iter(Preset::list_registries().iter().map(|preset| preset.name));
    let policy = parse_policy(&format!("allow.presets = {names:?}"));
    assert_host_verdicts(
        &policy,
        "allowed  GET pypi.org/simple/requests/
         allowed  GET pypi.org/pypi/requests/2.32.0/json
         absent   POST upload.pypi.org/legacy/
         allowed  GET registry.npmjs.org/@types%2fnode
         allowed  POST registry.npmjs.org/-/npm/v1/security/advisories/bulk
         allowed  POST registry.yarnpkg.com/-/npm/v1/security/audits
         unlisted POST registry.npmjs.org/-/npm/v1/tokens
         allowed  GET index.crates.io/se/rd/serde
         allowed  GET static.crates.io/crates/serde/1.0.0/download
         allowed  GET crates.io/api/v1/crates
         unlisted PUT crates.io/api/v1/crates/new
         allowed  GET proxy.golang.org/github.com/%21burnt%21sushi/toml/@v/list
         allowed  GET storage.googleapis.com/proxy-golang-org-prod/module.zip
         unlisted GET storage.googleapis.com/another-bucket/object
         allowed  GET index.rubygems.org/info/rake
         unlisted POST rubygems.org/api/v1/gems
         allowed  HEAD repo.maven.apache.org/maven2/junit/junit/4.13/junit-4.13.pom
         allowed  GET deb.debian.org/debian/pool/main/g/gcc-12/g%2b%2b-12_12.2.0-14_amd64.deb
         allowed  GET conda.anaconda.org/conda-forge/noarch/repodata.json.zst
         unlisted GET conda.anaconda.org/another-channel/noarch/repodata.json
         allowed  GET github.com/acme/app/releases/download/v1/app.tar.gz
         allowed  POST github.com/acme/app.git/git-upload-pack
         unlisted POST github.com/acme/app.git/git-receive-pack",
    );
    for entry in &policy.allow.hosts {
        for method in ["POST", "PUT", "PATCH", "DELETE"] {
            let request = format!("{method} {}/package", entry.pattern);
            assert_eq!(evaluate_request(&entry.routes, &request), "unlisted");
        }
    }
}

#[test]
fn host_entry_extends_registry_preset() {
    let policy = parse_policy(
        r#"[allow]
           presets = ["npm", "pypi", "NPM"]
           hosts = [
               { host = "registry.npmjs.org", routes.allow = ["PUT /mine"] },
               { host = "pypi.org:443", routes.deny = ["GET /simple/banned/**"] },
               "registry.yarnpkg.com",
           ]"#,
    );
    assert_host_verdicts(
        &policy,
        "allowed  PUT registry.npmjs.org/mine
         allowed  GET registry.npmjs.org/react
         unlisted PUT registry.npmjs.org/react
         denied   GET pypi.org/simple/banned/
         allowed  GET pypi.org/simple/requests/
         unlisted POST pypi.org/simple/requests/
         allowed  PUT registry.yarnpkg.com/react",
    );
}

#[test]
fn service_and_tcp_override_registry_preset() {
    let policy = parse_policy(
        r#"service.github.token = { env = "GITHUB_TOKEN" }
           allow.presets = ["github-downloads", "pypi"]
           allow.tcp = ["pypi.org:443", "codeload.github.com:22"]"#,
    );
    assert_host_verdicts(
        &policy,
        "absent  GET github.com/acme/app/archive/main.zip
         absent  GET pypi.org/simple/requests/
         allowed GET codeload.github.com/acme/app/zip/main",
    );
    assert_eq!(policy.allow.overridden_preset_hosts.len(), 2);
}

#[test]
fn unknown_registry_preset_suggests_name() {
    let error = "[allow]\npresets = ['npm', 'pypy']".parse::<Policy>();
    assert_eq!(
        error.unwrap_err().to_string(),
        "policy:2: allow.presets[1]: unknown preset; did you mean `pypi`?"
    );
}
