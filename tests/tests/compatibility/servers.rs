//! nginx, a Node server and httpbin, each on its own loopback address.

use std::net::TcpStream;

use interceptor_tests::api::TOKEN;
use interceptor_tests::*;

/// Each server has two hosts: `NAME.example.com` belongs to a service, and `public.NAME.example.com`
/// is in `[allow] hosts`.
pub const ADDRESSES: [(&str, &str); 3] = [
    ("nginx", "127.0.0.2"),
    ("node", "127.0.0.3"),
    ("httpbin", "127.0.0.4"),
];

/// Writes the files that nginx serves and that clients upload, and a certificate with no
/// subjectAltName, whose CA is appended to `test-ca.pem`.
const SETUP_SCRIPT: &str = "
    set -e
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=ca \
        -keyout ca.key -out ca.crt
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -CA ca.crt -CAkey ca.key \
        -subj /CN=public.nginx.example.com -addext basicConstraints=CA:FALSE \
        -keyout common-name.key -out common-name.crt
    cat ca.crt >>test-ca.pem
    mkdir files && cd files
    seq 60000 >text
    gzip <text >gzip
    brotli -q 5 <text >br
    zstd <text >zstd
    gzip <gzip >gzip,gzip
    zstd <br >br,zstd
    zstd --long=24 <text >zstd-window
    head -c 9000000 /dev/zero | brotli -q 5 -w 24 >br-window
";

const NGINX_CONFIGURATION: &str = r#"
    daemon off; master_process off; user nobody nogroup; pid nginx.pid; events {}
    http {
        access_log off;
        client_body_temp_path body; proxy_temp_path proxy; fastcgi_temp_path fastcgi;
        scgi_temp_path scgi; uwsgi_temp_path uwsgi;
        ssl_certificate leaf.pem; ssl_certificate_key leaf.pem;
        server {
            listen 127.0.0.2:443 ssl; listen 127.0.0.2:80; http2 on;
            root files;
            location /compressed/ { alias files/; gzip on; gzip_types *; }
            location /coded/ { alias files/; add_header Content-Encoding $arg_as; }
            location = /redirect { return 302 /text; }
            location = /protocol { return 200 "$server_protocol $scheme\n"; }
            location = /private {
                if ($http_authorization != "Bearer TOKEN") { return 401; }
                return 200 "authorized\n";
            }
        }
        server {
            listen 127.0.0.2:8443 ssl;
            ssl_protocols TLSv1.2; ssl_ciphers ECDHE-ECDSA-AES128-SHA;
            return 200 "cbc\n";
        }
        server {
            listen 127.0.0.2:8444 ssl;
            ssl_certificate common-name.crt; ssl_certificate_key common-name.key;
            return 200 "common name\n";
        }
    }
"#;

/// Returns the two hosts of the server `name`: that of the service, and the public one.
pub fn list_hosts(name: &str) -> [String; 2] {
    ["", "public."].map(|prefix| format!("{prefix}{name}.example.com"))
}

/// Starts the servers, and returns their processes once they listen.
pub fn start_servers(env: &TestEnv) -> [Process; 3] {
    let hosts = Vec::from_iter(ADDRESSES.iter().flat_map(|(name, _)| list_hosts(name)));
    let (certificate, key) = env
        .ca()
        .issue(&Vec::from_iter(hosts.iter().map(String::as_str)));
    env.write("leaf.pem", certificate + &key);
    env.command("sh")
        .args(["-c", SETUP_SCRIPT])
        .assert_success();

    let configuration = env.write("nginx.conf", NGINX_CONFIGURATION.replace("TOKEN", TOKEN));
    let mut nginx = env.command(programs::bin("nginx", "nginx"));
    nginx.args(["-e", "stderr", "-p"]).arg(env.path(""));
    let mut nginx = nginx.arg("-c").arg(configuration).spawn_captured();
    let mut node = env.command("node");
    node.arg(env.write("server.mjs", include_str!("server.mjs")));
    let mut node = node.args([ADDRESSES[1].1, "leaf.pem"]).spawn_captured();
    let mut httpbin = env.command(programs::bin("httpbin", "gunicorn"));
    httpbin.args(["--certfile=leaf.pem", "--keyfile=leaf.pem", "--timeout=0"]);
    let httpbin = httpbin.args(["--bind=127.0.0.4:443", "--threads=4", "httpbin:app"]);
    let mut httpbin = httpbin.spawn_captured();

    nginx.wait_until("nginx to listen", |_| {
        TcpStream::connect("127.0.0.2:8444").is_ok()
    });
    node.wait_for_output("listening");
    httpbin.wait_for_output("Listening at");
    [nginx, node, httpbin]
}
