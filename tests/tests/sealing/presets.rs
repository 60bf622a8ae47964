//! The presets' `seal` entries, with the vendors' clients.

use std::sync::Mutex;

use bytes::Bytes;

use super::*;

/// Returns a Git LFS server that stores one object. `create_actions` gets whether it is an upload.
fn start_lfs_server(
    env: &TestEnv,
    hosts: &[&str],
    create_actions: fn(bool) -> serde_json::Value,
    is_authorized: fn(&RecordedRequest) -> bool,
) -> MockServer {
    let object = Mutex::new(Bytes::new());
    MockServer::tls(env, hosts).respond_with(move |request| {
        if !request.path().ends_with("/objects/batch") {
            return match request.method.as_str() {
                _ if !is_authorized(&request) => text(403, ""),
                "PUT" => text(
                    200,
                    std::mem::replace(&mut *object.lock().unwrap(), request.body),
                ),
                "GET" => text(200, object.lock().unwrap().clone()),
                _ => text(200, ""),
            };
        }
        if request.header("authorization") != Some(&format_basic("x-access-token", TOKEN)) {
            return with_header(text(401, ""), "lfs-authenticate", "Basic realm=\"LFS\"");
        }
        let mut batch = request.json();
        batch["objects"][0]["actions"] = create_actions(batch["operation"] == "upload");
        batch["objects"][0]["authenticated"] = true.into();
        let body = json!({ "objects": batch["objects"] }).to_string();
        with_header(
            text(200, body),
            "content-type",
            "application/vnd.git-lfs+json",
        )
    })
}

/// Uploads and downloads a file through an SSH `remote`, and returns the client's trace.
fn push_and_fetch_object(sandbox: &Sandbox, remote: &str) -> String {
    let script = format!(
        "set -e
         git init -q app && cd app && git remote add origin {remote}
         git lfs install --local && git lfs track data && git config lfs.locksverify false
         head -c 2000000 /dev/urandom > data && git add .
         git -c user.name=Alice -c user.email=alice@example.com commit -qm data
         export GIT_TRACE=1 GIT_CURL_VERBOSE=1 LFS_DEBUG_HTTP=1
         git lfs push --object-id origin $(sha256sum data | cut -c-64)
         mv data ../expected && rm -r .git/lfs/objects && git checkout data
         cmp data ../expected"
    );
    sandbox.shell(&script).assert_success().stderr
}

#[test]
fn git_lfs_transfers_through_gitlab_preset() {
    let env = TestEnv::new();
    let engine = Engine::start(&env);
    let server = start_lfs_server(
        &env,
        &["gitlab.com"],
        |is_upload| {
            let action = json!({
                "href": "https://gitlab.com/acme/app.git/gitlab-lfs/objects/1",
                "header": { "Authorization": format_basic("alice", ISSUED) },
            });
            json!({ if is_upload { "upload" } else { "download" }: action })
        },
        |request| request.header("authorization") == Some(&format_basic("alice", ISSUED)),
    );
    let sandbox = attach_sandbox(
        &env,
        &engine,
        "[service.gitlab]\ntoken.file = 'token'",
        &server,
    );
    let trace = push_and_fetch_object(&sandbox, "git@gitlab.com:acme/app.git");
    assert!(
        trace.contains(&format_basic("alice", "handle")[..22]),
        "{trace}"
    );
    assert!(!trace.contains(&format_basic("alice", ISSUED)));
}

#[test]
fn git_lfs_transfers_through_github_preset() {
    let env = TestEnv::new();
    let engine = Engine::start(&env);
    let hosts = [
        "github.com",
        "lfs.github.com",
        "github-cloud.s3.amazonaws.com",
        "github-cloud.githubusercontent.com",
        "raw.githubusercontent.com",
    ];
    let server = start_lfs_server(
        &env,
        &hosts,
        |is_upload| match is_upload {
            false => {
                json!({ "download": { "href": "https://github-cloud.githubusercontent.com/1" } })
            }
            true => json!({
                "upload": {
                    "href": "https://github-cloud.s3.amazonaws.com/alambic/media/1",
                    "header": { "Authorization": "AWS4-HMAC-SHA256 Signature=1" },
                },
                "verify": {
                    "href": "https://lfs.github.com/acme/app/objects/1/verify",
                    "header": { "Authorization": format!("RemoteAuth {ISSUED}") },
                },
            }),
        },
        |request| match request.path() {
            "/acme/app/objects/1/verify" => {
                request.header("authorization") == Some(&format!("RemoteAuth {ISSUED}"))
            }
            "/acme/app/main/file" => {
                request.header("authorization") == Some(&format!("token {TOKEN}"))
            }
            _ => true,
        },
    );
    let policy = "[service.github]\ntoken.file = 'token'\n[allow]
        hosts = [{ host = 'github-cloud.s3.amazonaws.com', routes.allow = 'PUT /alambic/**' }]";
    let sandbox = attach_sandbox(&env, &engine, policy, &server);
    let trace = push_and_fetch_object(&sandbox, "git@github.com:acme/app.git");
    assert!(
        trace.contains("RemoteAuth handle_") && !trace.contains(ISSUED),
        "{trace}"
    );
    assert!(
        server
            .requests()
            .iter()
            .any(|it| it.path().ends_with("/verify"))
    );

    let authorization = format!("token {}", sandbox.env("GITHUB_TOKEN"));
    let get_file = |host| {
        (sandbox.http1(host)).call(
            "GET",
            "/acme/app/main/file",
            &[("authorization", &authorization)],
            "",
        )
    };
    assert_eq!(get_file("raw.githubusercontent.com").status, 200);
    get_file("github-cloud.githubusercontent.com").assert_refused("placeholder_misuse");
}

#[test]
fn huggingface_hub_uploads_with_sealed_xet_token() {
    const STORAGE_HOST: &str = "cas-server.xethub.hf.co";
    let env = TestEnv::new();
    let engine = Engine::start(&env);
    let server = MockServer::tls(&env, &["huggingface.co", STORAGE_HOST]).respond_with(|request| {
        let path = request.path();
        let expected_token = if path.starts_with("/api/") { TOKEN } else { ISSUED };
        if request.header("authorization") != Some(&format!("Bearer {expected_token}")) {
            return text(401, "");
        }
        let body = match path.split('/').collect::<Vec<_>>()[1..] {
            [.., "preupload", _] => {
                json!({ "files": [{ "path": "data.bin", "uploadMode": "lfs", "shouldIgnore": false }] })
            }
            [.., "xet-write-token", _] => {
                let (url, expiry) = (format!("https://{STORAGE_HOST}"), u32::MAX);
                let response = json(200, &json!({ "accessToken": ISSUED, "casUrl": url, "exp": expiry }));
                return with_header(response, "x-xet-access-token", ISSUED);
            }
            [.., "commit", _] => {
                json!({ "commitUrl": "https://huggingface.co/acme/model/commit/1", "commitOid": "1" })
            }
            ["v1", "xorbs", ..] => json!({ "was_inserted": true }),
            ["v1", "shards"] => json!({ "result": 1 }),
            _ => return text(404, ""),
        };
        json(200, &body)
    });
    let policy = "[service.huggingface]\ntoken.file = 'token'";
    let sandbox = attach_sandbox(&env, &engine, policy, &server);
    let source = "
import os, requests
from huggingface_hub import upload_file
print(upload_file(path_or_fileobj=os.urandom(300_000), path_in_repo='data.bin', repo_id='acme/model').oid)
url = 'https://huggingface.co/api/models/acme/model/xet-write-token/main'
response = requests.get(url, headers={'Authorization': 'Bearer ' + os.environ['HF_TOKEN']})
print(response.headers, response.text)";
    let output = run_python(&sandbox, source).stdout;
    assert!(output.starts_with("1\n") && output.contains("casUrl") && !output.contains(ISSUED));
    let requests = server.requests();
    assert!(
        requests
            .iter()
            .any(|it| it.path().starts_with("/v1/xorbs/") && it.body.len() > 300_000)
    );
}

#[test]
fn gemini_resumable_upload_works_with_key_parameter() {
    const UPLOAD_URL: &str = "https://generativelanguage.googleapis.com/upload/v1beta/files";
    let env = TestEnv::new();
    let engine = Engine::start(&env);
    let server = MockServer::tls(&env, &["generativelanguage.googleapis.com"]).respond_with(
        |request| match (request.query("key").as_deref(), request.query("upload_id")) {
            (Some(TOKEN), Some(_)) => text(200, request.body.len().to_string()),
            (Some(TOKEN), None) => {
                let url = format!("{UPLOAD_URL}?key={TOKEN}&upload_id=1&upload_protocol=resumable");
                let response = with_header(text(200, ""), "x-goog-upload-url", &url);
                with_header(response, "x-goog-upload-control-url", &url)
            }
            _ => text(403, ""),
        },
    );
    let sandbox = attach_sandbox(
        &env,
        &engine,
        "[service.gemini]\ntoken.file = 'token'",
        &server,
    );
    let script = format!(
        r#"set -e
        curl -fsS "{UPLOAD_URL}?key=$GEMINI_API_KEY" -D headers -H 'X-Goog-Upload-Command: start' \
            -H 'Content-Type: application/json' -d "{{'file': {{'display_name': 'data'}}}}"
        cat headers >&2
        url=$(grep -i 'x-goog-upload-url: ' headers | cut -d' ' -f2 | tr -d '\r')
        head -c 3000000 /dev/urandom | curl -fsS "$url" -X POST -T - -H 'Content-Type: video/mp4'"#
    );
    let output = sandbox.shell(&script).assert_success();
    assert_eq!(output.stdout, "3000000");
    assert!(!output.stderr.contains(TOKEN));
}
