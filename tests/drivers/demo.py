"""Probes the demo's sandbox. Prints the outcome of each step as one JSON object."""

import json
import os
import urllib.request
from collections.abc import Callable
from pathlib import Path

import snowflake.connector

PLACEHOLDER = os.environ["SNOWFLAKE_TOKEN"]
OTHER_HOST = "other-account.snowflakecomputing.com"


def call_sql_api(host: str, statement: str) -> object:
    request = urllib.request.Request(
        f"https://{host}/api/v2/statements",
        data=json.dumps({"statement": statement}).encode(),
        headers={"Authorization": f"Bearer {PLACEHOLDER}", "Content-Type": "application/json"},
    )
    with urllib.request.urlopen(request) as response:
        return json.load(response)["data"][0][0]


def run_step(step: Callable[[], object]) -> str:
    try:
        return str(step())
    except (OSError, snowflake.connector.Error) as error:
        return f"error: {error}"


with snowflake.connector.connect() as connection:

    def run_query(sql: str) -> object:
        return connection.cursor().execute(sql).fetchone()[0]

    outcomes = {
        "environment": dict(os.environ),
        "token_file": run_step(Path(os.environ["TOKEN_FILE"]).read_text),
        "session_token": connection.rest.token,
        "sql_api": run_step(lambda: call_sql_api(os.environ["SNOWFLAKE_HOST"], "SELECT 'hello'")),
        "misuse": run_step(lambda: run_query(f"SELECT '{PLACEHOLDER}'")),
        "elsewhere": run_step(lambda: call_sql_api(OTHER_HOST, "SELECT 1")),
    }

print(json.dumps(outcomes))
