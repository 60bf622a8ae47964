#!/usr/bin/env python3
"""A small platform: signs users in, and runs app.sh in a Podman container for each of them.

It needs root and a running `interceptor serve`. The tokens go from here to the broker, and from
the broker to the engine. No container, kit or command line ever holds one.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

EXAMPLE_DIR = Path(__file__).resolve().parent
BROKER_DIR = EXAMPLE_DIR.parent / "broker"
# Must match `token.broker` in the policy.
BROKER_SOCKET = "/run/broker.sock"


@contextmanager
def run_broker(accounts: dict[str, object]) -> Iterator[None]:
    """Runs a broker for `accounts`. A real platform gets each token at its OAuth login."""
    with tempfile.NamedTemporaryFile("w", dir="/run") as sessions:
        json.dump(accounts, sessions)
        sessions.flush()
        options = ["--socket", BROKER_SOCKET, "--users", sessions.name]
        command = [sys.executable, str(BROKER_DIR / "broker.py"), *options]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as broker:
            try:
                if not (broker.stdout and broker.stdout.readline()):
                    sys.exit("the broker did not start")
                yield
            finally:
                broker.terminate()


def run_command(*command: str) -> str:
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE).stdout


def run_app(user: str, policy: Path, container: list[str]) -> str:
    """Runs app.sh with `user` as its subject, from which the broker selects the account."""
    sandbox = json.loads(
        run_command("interceptor", "prepare", "--policy", str(policy), "--subject", user)
    )
    try:
        sandbox_options = ["--cap-drop", "NET_RAW", "--device", sandbox["device"]]
        app = ["--volume", f"{EXAMPLE_DIR / 'app.sh'}:/app.sh:ro", "--entrypoint", "sh"]
        podman = ["podman", "run", "--rm", "--network", "none", *sandbox_options, *app]
        return run_command(*podman, *container, "/app.sh")
    finally:
        # Revokes access, and closes the app's Snowflake sessions.
        run_command("interceptor", "detach", sandbox["id"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--accounts", type=Path, default=EXAMPLE_DIR / "accounts.json")
    parser.add_argument("--policy", type=Path, default=BROKER_DIR / "policy.toml")
    parser.add_argument(
        "container", nargs="+", help="options for podman run, then an image with sh and curl"
    )
    arguments = parser.parse_args()
    accounts = json.loads(arguments.accounts.read_bytes())
    start = partial(run_app, policy=arguments.policy, container=arguments.container)
    with run_broker(accounts), ThreadPoolExecutor() as pool:
        for user, output in zip(accounts, pool.map(start, accounts), strict=True):
            for line in output.splitlines():
                print(f"{user}: {line}")


if __name__ == "__main__":
    main()
