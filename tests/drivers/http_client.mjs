// Sends one request to each URL in its arguments, in order, with Node's fetch or its HTTP/2 client.
// Prints a JSON line for each, with the field names of curl's `%{json}`, and saves each body.

import { readFileSync, writeFileSync } from "node:fs";
import { connect, constants } from "node:http2";
import { basename } from "node:path";
import { setTimeout } from "node:timers/promises";
import { parseArgs } from "node:util";

const { values, positionals } = parseArgs({
  allowPositionals: true,
  options: {
    "body-file": { type: "string" },
    "interval-ms": { type: "string", default: "0" },
    http2: { type: "boolean" },
  },
});
const body = values["body-file"] && readFileSync(values["body-file"]);
const method = body ? "POST" : "GET";
const headers = { authorization: `Bearer ${process.env.API_KEY}` };
let session;

/** @param {URL} url */
async function sendWithFetch(url) {
  const response = await fetch(url, { method, headers, body });
  return { status: response.status, text: await response.text() };
}

/** @param {URL} url */
function sendOnSession(url) {
  if (!session || session.closed || session.destroyed) {
    // Each stream reports its session's error too.
    session = connect(url.origin).on("error", () => {});
  }
  const stream = session.request({ ...headers, ":method": method, ":path": url.pathname });
  return new Promise((resolve, reject) => {
    const response = { status: undefined, text: "" };
    const rejectWith = (error) => reject(Object.assign(error, { rstCode: stream.rstCode }));
    stream.on("response", (head) => (response.status = head[":status"]));
    stream.on("data", (chunk) => (response.text += chunk));
    stream.on("error", rejectWith);
    // If a TCP reset arrives during a write, Node 20 can end the session without any event.
    const rejectOnExit = () => {
      session = undefined;
      reject(new Error("the connection closed, and the stream emitted no event"));
    };
    process.once("beforeExit", rejectOnExit);
    stream.on("close", () => {
      process.off("beforeExit", rejectOnExit);
      if (response.status && stream.rstCode === constants.NGHTTP2_NO_ERROR) {
        resolve(response);
      } else {
        rejectWith(new Error(`the stream closed with error code ${stream.rstCode}`));
      }
    });
    stream.end(body);
  });
}

/**
 * Repeats the request once if the server did not process it (RFC 9113, section 8.7).
 * @param {URL} url
 */
async function sendWithHttp2(url) {
  try {
    return await sendOnSession(url);
  } catch (error) {
    if (error.rstCode !== constants.NGHTTP2_REFUSED_STREAM) {
      throw error;
    }
    return sendOnSession(url);
  }
}

const sendRequest = values.http2 ? sendWithHttp2 : sendWithFetch;
for (const [index, url] of positionals.entries()) {
  if (index > 0) {
    await setTimeout(Number(values["interval-ms"]));
  }
  try {
    const { status, text } = await sendRequest(new URL(url));
    writeFileSync(basename(url), text);
    console.log(JSON.stringify({ url, http_code: status, errormsg: null }));
  } catch (error) {
    console.log(JSON.stringify({ url, http_code: 0, errormsg: String(error.cause ?? error) }));
  }
}
session?.destroy();
