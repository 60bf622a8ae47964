"""Runs each step in its arguments with Snowflake's Python connector; prints the results."""

import json
import sys
from collections.abc import Callable
from pathlib import Path

import snowflake.connector
from snowflake.connector import SnowflakeConnection


def run_query(connection: SnowflakeConnection, sql: str) -> object:
    return connection.cursor().execute(sql).fetchone()[0]


def bind_parameter(connection: SnowflakeConnection) -> object:
    return connection.cursor().execute("SELECT ?", ["bound"]).fetchone()[0]


def run_async_query(connection: SnowflakeConnection) -> object:
    cursor = connection.cursor()
    cursor.execute_async("SELECT 'later'")
    cursor.get_results_from_sfqid(cursor.sfqid)
    return cursor.fetchall()[0][0]


def cancel_query(connection: SnowflakeConnection) -> object:
    cursor = connection.cursor()
    cursor.execute_async("SELECT SYSTEM$WAIT(600)")
    before = connection.get_query_status(cursor.sfqid)
    cursor.abort_query(cursor.sfqid)
    return [before.name, connection.get_query_status(cursor.sfqid).name]


def send_heartbeat(connection: SnowflakeConnection) -> object:
    return connection.is_valid()


def count_chunked_rows(connection: SnowflakeConnection) -> object:
    return len(connection.cursor().execute("SELECT * FROM CHUNKS(1, 3, 100)").fetchall())


def put_and_get(connection: SnowflakeConnection) -> object:
    Path("down").mkdir()
    Path("report.csv").write_text("a,b\n1,2\n")
    connection.cursor().execute(f"PUT file://{Path.cwd()}/report.csv @~")
    connection.cursor().execute(f"GET @~/report.csv file://{Path.cwd()}/down")
    return Path("down/report.csv").read_text()


def write_data_frame(connection: SnowflakeConnection) -> object:
    import pandas
    from snowflake.connector.pandas_tools import write_pandas

    return write_pandas(connection, pandas.DataFrame({"A": range(1000)}), "T")[0]


def bind_many_rows(connection: SnowflakeConnection) -> object:
    rows = [(number, "text") for number in range(2000)]
    connection.cursor().executemany("INSERT INTO T VALUES (?, ?)", rows)
    return True


STEPS: dict[str, Callable[[SnowflakeConnection], object]] = {
    "binds": bind_parameter,
    "async": run_async_query,
    "cancel": cancel_query,
    "heartbeat": send_heartbeat,
    "chunks": count_chunked_rows,
    "put-and-get": put_and_get,
    "data-frame": write_data_frame,
    "large-binds": bind_many_rows,
}


def run_step(connection: SnowflakeConnection, step: str) -> object:
    try:
        return STEPS[step](connection) if step in STEPS else run_query(connection, step)
    # Versions 3 and 4 raise an OSError for a truncated response.
    except (snowflake.connector.Error, OSError) as error:
        return {"error": str(error)}


snowflake.connector.paramstyle = "qmark"
with snowflake.connector.connect() as session:
    print(json.dumps([run_step(session, step) for step in sys.argv[1:]], default=str))
