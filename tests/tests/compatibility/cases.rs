//! The shell scripts that run on both routes.

/// Defines the base URLs and the clients. `SERVICE_*` hosts get the credential, so their traffic is
/// scanned in both directions. Each `fetch_*` function prints one line for each of `$URLS`.
pub const PRELUDE: &str = r#"
    set -f
    SERVICE_NGINX=https://nginx.example.com NGINX=https://public.nginx.example.com
    SERVICE_NODE=https://node.example.com NODE=https://public.node.example.com
    HTTPBIN=https://httpbin.example.com
    URLS="$SERVICE_NGINX/private $SERVICE_NGINX/text $SERVICE_NGINX/compressed/text
        $SERVICE_NGINX/redirect $SERVICE_NGINX/missing $SERVICE_NGINX/coded/gzip?as=gzip
        $SERVICE_NODE/echo?q=a+b%2Fc $SERVICE_NODE/headers/90 $SERVICE_NODE/trailers
        $HTTPBIN/status/418 $HTTPBIN/status/204 $HTTPBIN/stream-bytes/70000?seed=1
        $HTTPBIN/drip?duration=0.4&numbytes=4&delay=0 $HTTPBIN/encoding/utf8 $HTTPBIN/image/png"
    curl() { command curl --silent --show-error --globoff "$@"; }
    fetch_with_curl() {
        for url in $URLS; do
            curl "$@" --compressed --location --oauth2-bearer "$API_KEY" --output ~/body \
                --write-out '%{http_code} %{content_type} ' "$url" && sha256sum <~/body || return
        done
    }
    fetch_with_wget() {
        for url in $URLS; do
            wget --quiet --tries=1 --ca-certificate="$SSL_CERT_FILE" --compression=auto \
                --content-on-error --header="Authorization: Bearer $API_KEY" -O ~/body "$url"
            echo "status=$? $(sha256sum <~/body)"
        done
    }
    fetch_with_node() {
        node --input-type=module --eval '
            import { createHash } from "node:crypto";
            const headers = { authorization: `Bearer ${process.env.API_KEY}` };
            for (const url of process.argv.slice(1)) {
                const response = await fetch(url, { headers });
                const hash = createHash("sha256").update(Buffer.from(await response.arrayBuffer()));
                console.log(response.status, response.statusText, hash.digest("hex"));
            }' $URLS
    }
    fetch_with_requests() {
        "$PYTHON" -c 'if True:
            import hashlib, os, sys, requests
            session = requests.Session()
            session.headers["Authorization"] = "Bearer " + os.environ["API_KEY"]
            for url in sys.argv[1:]:
                response = session.get(url)
                print(response.status_code, response.reason, hashlib.sha256(response.content).hexdigest())
            ' $URLS
    }
    # Sends a request and a FIN in one segment, and prints the response's body.
    send_and_half_close() {
        "$PYTHON" -c 'if True:
            import socket
            connection = socket.create_connection(("public.node.example.com", 80))
            request = b"GET /delayed HTTP/1.1\r\nHost: public.node.example.com\r\n\r\n"
            connection.send(request, socket.MSG_MORE)
            connection.shutdown(socket.SHUT_WR)
            response = connection.makefile().read()
            print(repr(response.split("\n")[0]), response.split("\n\n")[1])'
    }
"#;

/// A script whose output contains `expected`, and is the same on both routes.
pub struct IdenticalCase {
    pub script: &'static str,
    pub expected: &'static str,
}

const fn expect_same(script: &'static str, expected: &'static str) -> IdenticalCase {
    IdenticalCase { script, expected }
}

#[rustfmt::skip]
pub const IDENTICAL_CASES: &[IdenticalCase] = &[
    expect_same("URLS=\"$URLS $SERVICE_NODE/unframed\"; fetch_with_curl --http2", "200 image/png"),
    expect_same("URLS=\"$URLS $SERVICE_NODE/unframed\"; fetch_with_curl --http1.1", "200 image/png"),
    expect_same("fetch_with_wget", "status=0"),
    expect_same("URLS=\"$URLS $SERVICE_NODE/unframed\"; fetch_with_node", "200 Fine"),
    expect_same("URLS=\"$URLS $SERVICE_NODE/unframed\"; fetch_with_requests", "200 Fine"),
    expect_same("curl --oauth2-bearer $API_KEY $SERVICE_NGINX/private", "authorized"),
    expect_same("curl --head $SERVICE_NGINX/text | grep -i -e length -e etag", "content-length: 348894"),
    expect_same("curl --range 6-9 $SERVICE_NGINX/text", "4\n5\n"),
    expect_same("curl -F file=@text -F a=b $HTTPBIN/post | grep -o '\"a\": *\"b\"'", "\"b\""),
    expect_same("curl -b '' -L $HTTPBIN/cookies/set?name=value", "\"value\""),
    expect_same("curl --http1.1 -T - $SERVICE_NODE/echo <text", "PUT /echo identity"),

    // Content encodings
    expect_same("for coding in gzip br zstd gzip,gzip br,zstd; do
        curl --compressed $SERVICE_NGINX/coded/$coding?as=$coding | cmp - text && echo $coding
        done", "gzip\nbr\nzstd\ngzip,gzip\nbr,zstd\n"),
    expect_same("for coding in gzip br zstd gzip,gzip br,zstd; do
        curl --data-binary @$coding -H Content-Encoding:$coding $SERVICE_NODE/echo
        done", "POST /echo br,zstd"),
    expect_same("curl --compressed $HTTPBIN/deflate $HTTPBIN/brotli | grep -o -e deflated -e '\"brotli'", "deflated\n\"brotli"),
    expect_same("curl --range 0-9999 $SERVICE_NGINX/coded/gzip?as=gzip | wc -c", "10000"),
    expect_same("curl --range 10-9999 $NGINX/coded/gzip?as=gzip | wc -c", "9990"),
    expect_same("curl $NGINX/coded/text?as=snappy | wc -c", "348894"),
    expect_same("for coding in snappy gzip zstd; do
        curl --data-binary @text -H Content-Encoding:$coding $NODE/echo
        done", "POST /echo snappy"),
    expect_same("head -c 999 gzip | curl --data-binary @- -H Content-Encoding:gzip $NODE/echo", "POST /echo gzip"),

    // URLs and headers
    expect_same(r#"curl --http1.1 $SERVICE_NODE/echo?q='stars:>1000' $SERVICE_NODE/echo?q='{"a":1}' $SERVICE_NODE/echo/'<`>'"#, "stars:>1000"),
    expect_same(r#"curl $SERVICE_NODE/echo?q='stars:>1000' && curl -d a $SERVICE_NODE/echo?q='{"a":1}'"#, r#"POST /echo?q={"a":1}"#),
    expect_same("curl --http1.1 --data-binary @text $SERVICE_NODE/echo?'<'", "POST /echo?<"),
    expect_same("curl $SERVICE_NODE/url?q='{a}|[b]^\\'", "{a}|[b]^\\"),
    expect_same("for version in --http1.1 --http2; do curl $version -i $SERVICE_NODE/headers/1500 | grep -c ^x-; done", "1500\n1500"),
    expect_same("for version in --http1.1 --http2; do curl $version $(seq -f -Hx-%g:a 500) $SERVICE_NODE/count; done", "503 headers\n503"),
    expect_same("curl -H 'Forwarded: for=localhost' $SERVICE_NODE/header/forwarded", "=for=localhost"),
    expect_same("curl -H 'X-Forwarded-Host: node.example.com' $SERVICE_NODE/header/x-forwarded-host", "=node.example.com"),
    expect_same("for base in $NODE $SERVICE_NODE; do curl -d a -H X-HTTP-Method-Override:PATCH $base/header/x-http-method-override; done", "=PATCH"),
    expect_same("curl $SERVICE_NODE/obsolete $SERVICE_NODE/hints", "old\nfinal"),

    // Framings
    expect_same("curl --http2-prior-knowledge -w %{http_version} http://public.nginx.example.com/protocol", "HTTP/2.0 http\n2"),
    expect_same("curl --http2 http://public.nginx.example.com/protocol", "HTTP/1.1 http"),
    expect_same("curl --http1.0 --no-alpn $SERVICE_NODE/url $SERVICE_NODE/unframed", "/url\nuntil the close"),
    expect_same("curl --http1.1 -i -H TE:trailers $SERVICE_NODE/trailers | tail -n 1", "x-sum: 42"),
    expect_same("curl --http1.1 $NODE/truncated; echo status=$?", "last-wordstatus=18"),
    expect_same("send_and_half_close | grep -o '.*delayed'", "'HTTP/1.1 200 OK' delayed"),
    expect_same(r#"node --eval 'require("tls").connect(443, "node.example.com", { servername: "node.example.com" })
        .end("GET /delayed HTTP/1.1\r\nHost: node.example.com\r\n\r\n").pipe(process.stdout)' | grep -o -e ^HTTP.* -e ^delayed"#, "\ndelayed"),
];

/// A script whose output contains `direct` on one route and `engine` on the other.
pub struct Difference {
    /// The first column of its row in `docs/compatibility.md`.
    pub id: &'static str,
    pub script: &'static str,
    pub direct: &'static str,
    pub engine: &'static str,
}

const fn expect_difference(
    id: &'static str,
    script: &'static str,
    direct: &'static str,
    engine: &'static str,
) -> Difference {
    Difference {
        id,
        script,
        direct,
        engine,
    }
}

#[rustfmt::skip]
pub const DIFFERENCES: &[Difference] = &[
    expect_difference("certificate", "curl -v $NODE/url 2>&1 | grep issuer", "CN=Test CA", "issuer"),
    expect_difference("client-certificate", "curl --cert ../leaf.pem $NODE:8443/url", "/url", "asked for a client certificate"),
    expect_difference("legacy-tls", "curl $NGINX:8443/", "cbc", "ECDHE and an AEAD cipher"),
    expect_difference("common-name", "curl $NGINX:8444/", "common name", "subjectAltName lacks the host"),
    expect_difference("connection-error", "curl $NODE:8444/", "exit=7", "upstream_unreachable"),
    expect_difference("close-notify", "URLS=$SERVICE_NODE/unframed; fetch_with_wget", "status=4", "status=0"),
    expect_difference("http-version", "curl -w version=%{http_version} $NODE/url", "version=1.1", "version=2"),
    expect_difference("url-encoding", "curl --http1.1 $NODE/url?'>'", "/url?>", "/url?%3E"),
    expect_difference("url-http2", "curl $NGINX/protocol?q='stars:>1000'", "HTTP/2.0", "HTTP/1.1"),
    expect_difference("request-target", "curl -X OPTIONS --request-target '*' $NODE", "*\n", "must be a path"),
    expect_difference("host", "curl -H Host:other.example.com $NODE/header/host", "=other", "host_mismatch"),
    expect_difference("override-header", "curl -H X-Original-URL:/a $NODE/url", "/url", "read another path"),
    expect_difference("override-header", "curl -d a -H X-HTTP-Method:TRACE $SERVICE_NODE/url", "/url", "read another method"),
    expect_difference("hop-by-hop", "curl --http1.1 -i $NODE/url | grep -ci ^keep-alive", "1\n", "0\n"),
    expect_difference("header-syntax", "curl --http1.1 -i $NODE/obsolete", "a\r\n b\r\nX-Space :", "X-A: 2\r\nX-Folded: a b\r\nX-Space: c"),
    expect_difference("header-count", "curl $NODE/headers/2001", "many", "limit of 2000 headers"),
    expect_difference("interim-response", "curl --http1.1 -i $NODE/hints | head -n 1", "103 Early", "200 OK"),
    expect_difference("trailers", "curl --http1.1 -i $NODE/trailers | tail -n 1", "x-sum: 42", "body"),
    expect_difference("half-close", "send_and_half_close", "fin=true", "fin=false"),
    expect_difference("upgrade", "curl --http1.1 -i -HConnection:upgrade -HUpgrade:SPDY/3.1 $NODE", "101 Switching", "upgrade to SPDY/3.1"),
    expect_difference("websocket-compression", "curl --http1.1 -i -HConnection:upgrade -HUpgrade:websocket -HSec-WebSocket-Extensions:permessage-deflate $NODE", "Extensions: permessage", "Extensions: none"),
    expect_difference("accept-encoding", "curl -HAccept-Encoding:br,gzip $SERVICE_NODE/header/accept-encoding", "=br,gzip", "=gzip"),
    expect_difference("unknown-encoding", "curl -d a -HContent-Encoding:snappy $SERVICE_NODE/echo", "POST /echo snappy", "unsupported content encoding"),
    expect_difference("unknown-encoding", "curl $SERVICE_NGINX/coded/text?as=snappy | head -c 300", "1\n2\n", "unsupported content encoding"),
    expect_difference("window", "curl --data-binary @zstd-window -HContent-Encoding:zstd $SERVICE_NODE/echo", "POST /echo zstd", "limit of 8 MiB"),
    expect_difference("window", "curl --data-binary @br-window -HContent-Encoding:br $SERVICE_NODE/echo", "POST /echo br", "limit of 4 MiB"),
    expect_difference("encoded-range", "curl --range 1-99 -w %{http_code} $SERVICE_NGINX/coded/gzip?as=gzip", "206", "doesn't start at byte 0"),
    expect_difference("reflected-token", "curl --oauth2-bearer $API_KEY $HTTPBIN/bearer", "authenticated", "secret_reflected"),
    expect_difference("withheld-word", "curl --http1.1 $SERVICE_NODE/truncated", "line\nlast-word", "line\nexit=18"),
];
