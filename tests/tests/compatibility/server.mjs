// A Node server on ports 80 and 443 of an address, for behavior that nginx and httpbin lack.
// Usage: node server.mjs ADDRESS CERTIFICATE_AND_KEY_FILE
import { createHash } from "node:crypto";
import { once } from "node:events";
import { readFileSync } from "node:fs";
import http from "node:http";
import https from "node:https";
import { buffer } from "node:stream/consumers";
import { setImmediate, setTimeout } from "node:timers/promises";

const [address, pemPath] = process.argv.slice(2);
const pem = readFileSync(pemPath);

const routes = {
  async echo(request, response) {
    const body = await buffer(request);
    const digest = createHash("sha256").update(body).digest("hex");
    const coding = request.headers["content-encoding"] ?? "identity";
    response.end(`${request.method} ${unescape(request.url)} ${coding} ${digest}\n`);
  },
  url: (request, response) => response.end(`${request.url}\n`),
  header: (request, response, name) => response.end(`${name}=${request.headers[name]}\n`),
  count: (request, response) => response.end(`${request.rawHeaders.length / 2} headers\n`),
  headers(request, response, count) {
    for (let index = 0; index < Number(count); index++) response.setHeader(`x-${index}`, "a");
    response.end("many\n");
  },
  hints(request, response) {
    response.writeEarlyHints({ link: "</a.css>; rel=preload" });
    response.end("final\n");
  },
  trailers(request, response) {
    response.writeHead(200, { trailer: "x-sum" });
    response.addTrailers({ "x-sum": "42" });
    response.end("body\n");
  },
  async delayed(request, response) {
    await setTimeout(600);
    // Lets the event loop read a FIN that has arrived.
    await setImmediate();
    response.end(`delayed fin=${request.socket.readableEnded}\n`);
  },
  // Closes the TCP socket under TLS, so that no close_notify is sent.
  unframed({ socket }) {
    socket.write("HTTP/1.0 200 Fine\r\n\r\nuntil the close\n", () => socket.destroy());
  },
  truncated({ socket }) {
    socket.end("HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\nline\nlast-word");
  },
  obsolete({ socket }) {
    const headers = "X-A: 1\r\nX-Folded: a\r\n b\r\nX-Space : c\r\nX-A: 2\r\nContent-Length: 4";
    // Without this header, the next request races with the close.
    socket.end(`HTTP/1.1 200 OK\r\n${headers}\r\nConnection: close\r\n\r\nold\n`);
  },
};

function handleRequest(request, response) {
  const [, name, argument] = request.url.split(/[/?]/);
  (routes[name] ?? routes.url)(request, response, argument);
}

// Each offer of a protocol is accepted, and the connection then ends.
function handleUpgrade({ headers }, socket) {
  const extensions = headers["sec-websocket-extensions"] ?? "none";
  socket.end(
    `HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: ${headers.upgrade}\r\n` +
      `X-Extensions: ${extensions}\r\n\r\n`,
  );
}

const options = { key: pem, cert: pem, maxHeaderSize: 1 << 20, allowHalfOpen: true };
const servers = {
  80: http.createServer(options),
  443: https.createServer(options).on("upgrade", handleUpgrade),
  8443: https.createServer({ ...options, ca: pem, requestCert: true, rejectUnauthorized: false }),
};
servers[8443].on("secureConnection", (socket) => {
  if (!socket.getPeerCertificate().raw) socket.destroy();
});
for (const [port, server] of Object.entries(servers)) {
  server.httpAllowHalfOpen = true;
  await once(server.on("request", handleRequest).listen(Number(port), address), "listening");
}
console.log("listening");
