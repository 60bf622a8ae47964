"""Prints the seconds that Snowflake's Python connector takes to log in and run one query."""

import os
import time

import snowflake.connector

started = time.perf_counter()
with snowflake.connector.connect(
    account=os.environ["SNOWFLAKE_ACCOUNT"],
    host=os.environ["SNOWFLAKE_HOST"],
    token=os.environ["SNOWFLAKE_TOKEN"],
    authenticator="oauth",
    user="ALICE",
) as session:
    rows = session.cursor().execute("SELECT 'first'").fetchall()
    elapsed = time.perf_counter() - started
    if rows != [("first",)]:
        raise SystemExit(f"unexpected rows: {rows}")
    print(elapsed)
