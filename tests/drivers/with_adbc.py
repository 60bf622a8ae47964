"""Runs each step in its arguments with gosnowflake, through ADBC; prints the results."""

import json
import os
import sys
import threading
from pathlib import Path

from adbc_driver_manager import Error
from adbc_driver_manager.dbapi import Cursor
from adbc_driver_snowflake import dbapi


def cancel_query(cursor: Cursor) -> bool:
    """Cancels repeatedly, since the driver does not report when the query has started."""
    finished = threading.Event()

    def cancel_repeatedly() -> None:
        while not finished.wait(1):
            cursor.adbc_cancel()

    canceller = threading.Thread(target=cancel_repeatedly)
    canceller.start()
    try:
        cursor.execute("SELECT SYSTEM$WAIT(600)")
    except Error as error:
        return "context canceled" in str(error)
    finally:
        finished.set()
        canceller.join()
    return False


def put_and_get(cursor: Cursor) -> str:
    Path("down").mkdir()
    Path("report.csv").write_text("a,b\n1,2\n")
    cursor.execute(f"PUT file://{Path.cwd()}/report.csv @~")
    cursor.execute(f"GET @~/report.csv file://{Path.cwd()}/down")
    return Path("down/report.csv").read_text()


def run_step(cursor: Cursor, step: str) -> object:
    try:
        if step == "chunks":
            cursor.execute("SELECT * FROM CHUNKS(1, 3, 100)")
            return len(cursor.fetchall())
        if step == "put-and-get":
            return put_and_get(cursor)
        if step == "cancel":
            return cancel_query(cursor)
        if step == "binds":
            cursor.execute("SELECT ?", ["bound"])
        else:
            cursor.execute(step)
        rows = cursor.fetchall()
        return rows[0][0] if rows else None
    except Error as error:
        return {"error": str(error)}


AUTH_TYPES = {"oauth": "auth_oauth", "programmatic_access_token": "auth_pat"}
OPTIONS = {
    "adbc.snowflake.sql.account": os.environ["SNOWFLAKE_ACCOUNT"],
    "adbc.snowflake.sql.uri.host": os.environ["SNOWFLAKE_HOST"],
    "adbc.snowflake.sql.auth_type": AUTH_TYPES[os.environ["SNOWFLAKE_AUTHENTICATOR"]],
    "adbc.snowflake.sql.client_option.auth_token": os.environ["SNOWFLAKE_TOKEN"],
}

with dbapi.connect(db_kwargs=OPTIONS, autocommit=True) as session:
    results = []
    for argument in sys.argv[1:]:
        with session.cursor() as step_cursor:
            results.append(run_step(step_cursor, argument))
    print(json.dumps(results, default=str))
