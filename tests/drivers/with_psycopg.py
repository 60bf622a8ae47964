"""Uses psycopg with the kit's variables. Exits with 0 if every feature works."""

import os
import threading
from collections.abc import Callable

import psycopg

URL = os.environ["DATABASE_URL"]
PLACEHOLDER = os.environ["PGPASSWORD"]
INSERT = "INSERT INTO items VALUES (%s)"


def assert_refused(
    connection: psycopg.Connection, action: Callable[[psycopg.Connection], object], location: str
) -> None:
    try:
        action(connection)
    except psycopg.Error as error:
        assert f"placeholder was found in {location}" in str(error), error
    else:
        raise AssertionError(f"a placeholder in {location} was accepted")


def copy_in_parts(connection: psycopg.Connection) -> None:
    with connection.cursor().copy("COPY items FROM STDIN") as copy:
        copy.write(PLACEHOLDER[:40])
        copy.write(PLACEHOLDER[40:] + "\n")


def insert_in_pipeline(connection: psycopg.Connection) -> None:
    with connection.pipeline() as pipeline:
        connection.execute(INSERT, ["before the refusal"])
        pipeline.sync()
        connection.execute(INSERT, [PLACEHOLDER])


with psycopg.connect(URL, autocommit=True) as connection:
    connection.execute("CREATE TABLE items (name text)")
    with connection.pipeline():
        for index in range(500):
            connection.execute(INSERT, [f"pipelined {index}"], prepare=True)
    with connection.cursor().copy("COPY items FROM STDIN") as copy:
        for index in range(20_000):
            copy.write_row([f"copied {index}"])
    with connection.cursor().copy("COPY items TO STDOUT") as copy:
        assert len(list(copy.rows())) == 20_500

    connection.execute("LISTEN news")
    with psycopg.connect() as sender:
        sender.execute("NOTIFY news, 'hello'")
        sender_id = sender.info.backend_pid
    [notification] = connection.notifies(stop_after=1)
    assert (notification.payload, notification.pid) == ("hello", sender_id)

    is_finished = threading.Event()

    def cancel_until_finished() -> None:
        while not is_finished.wait(0.1):
            sleeper.cancel_safe(timeout=0)

    with psycopg.connect(URL, autocommit=True) as sleeper:
        canceller = threading.Thread(target=cancel_until_finished)
        canceller.start()
        try:
            sleeper.execute("SELECT pg_sleep(600)")
        except psycopg.errors.QueryCanceled:
            is_finished.set()
        canceller.join()

    assert_refused(connection, lambda it: it.execute(f"SELECT '{PLACEHOLDER}'"), "SQL")
    assert_refused(connection, lambda it: it.execute(INSERT, [PLACEHOLDER]), "a parameter")
    assert_refused(connection, copy_in_parts, "COPY data")
    assert_refused(connection, insert_in_pipeline, "a parameter")
    padded = [PLACEHOLDER.center(8_000_000)]
    assert_refused(psycopg.connect(URL), lambda it: it.execute(INSERT, padded), "a parameter")
    assert connection.execute("SELECT count(*) FROM items").fetchone() == (20_501,)
