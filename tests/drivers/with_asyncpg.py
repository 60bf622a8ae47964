"""Uses asyncpg with the kit's variables. Exits with 0 if every feature works."""

import asyncio
import os

import asyncpg

URL = os.environ["DATABASE_URL"]
INSERT = "INSERT INTO items VALUES ($1)"


async def main() -> None:
    connection = await asyncpg.connect(ssl="verify-full", server_settings={"jit": "off"})
    await connection.execute("CREATE TABLE items (name text)")
    await connection.executemany(INSERT, [(f"bound {index}",) for index in range(500)])
    await connection.copy_records_to_table("items", records=[("copied",)] * 500)

    payloads: asyncio.Queue[str] = asyncio.Queue()
    await connection.add_listener("news", lambda *arguments: payloads.put_nowait(arguments[-1]))
    async with asyncpg.create_pool(URL, min_size=4, max_size=4) as pool:
        counts = await asyncio.gather(
            *(pool.fetchval("SELECT count(*) FROM items") for _ in range(16))
        )
        assert counts == [1000] * 16
        await pool.execute("NOTIFY news, 'hello'")
        assert await payloads.get() == "hello"

        sleep = asyncio.create_task(connection.execute("SELECT pg_sleep(600)"))
        while not await pool.fetch("SELECT FROM pg_stat_activity WHERE wait_event = 'PgSleep'"):
            await asyncio.sleep(0.05)
        sleep.cancel()
        await asyncio.wait([sleep])
        # This waits for the cancelled statement.
        assert await connection.fetchval("SELECT 1") == 1

    try:
        await connection.execute(INSERT, os.environ["PGPASSWORD"])
    except asyncpg.PostgresError as error:
        assert "placeholder was found in a parameter" in str(error), error
    else:
        raise AssertionError("the placeholder was accepted")


asyncio.run(main())
