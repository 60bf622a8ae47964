#!/usr/bin/env python3
"""A token broker for interceptor, on a Unix socket.

It reads a JSON file that maps each subject to its token and account. A real broker would
query the platform's session store instead. docs/credentials.md describes the exchange.
"""

import argparse
import json
import os
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingUnixStreamServer

LIFETIME_SECONDS = 600


class Broker(ThreadingUnixStreamServer):
    daemon_threads = True
    request_queue_size = 1024

    def __init__(self, socket: Path, users: Path) -> None:
        self.users = users
        if socket.is_socket():
            socket.unlink()
        # Any client of the socket can get any user's token, so allow only the owner and root.
        os.umask(0o077)
        super().__init__(str(socket), Handler)

    def build_response(self, subject: str) -> tuple[HTTPStatus, dict[str, object]]:
        """Reads the file each time, so that removing a user revokes their access."""
        try:
            users = json.loads(self.users.read_bytes())
        except (OSError, ValueError):
            # Not "revoked": tokens that are still valid keep working through an outage.
            return HTTPStatus.SERVICE_UNAVAILABLE, {}
        if subject not in users:
            return HTTPStatus.FORBIDDEN, {"revoked": True}
        return HTTPStatus.OK, {"expires_in": LIFETIME_SECONDS, **users[subject]}


class Handler(BaseHTTPRequestHandler):
    server: Broker

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status, reply = self.server.build_response(request["subject"])
        body = json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def address_string(self) -> str:
        """For the log: a Unix socket's client has no address."""
        return "engine"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--socket", type=Path, required=True)
    parser.add_argument("--users", type=Path, required=True)
    arguments = parser.parse_args()
    with Broker(arguments.socket, arguments.users) as broker:
        print("listening on", arguments.socket, flush=True)
        broker.serve_forever()


if __name__ == "__main__":
    main()
