// Uses node-postgres with the kit's variables. Exits with 0 if every feature works.
import assert from "node:assert/strict";
import { once } from "node:events";
import { createRequire } from "node:module";

const { Client, Pool } = createRequire(import.meta.url)("pg");
const INSERT = "INSERT INTO items VALUES ($1)";

const client = new Client();
await client.connect();
await client.query("CREATE TABLE items (name text)");
await client.query("LISTEN news");

const pool = new Pool({
  connectionString: `${process.env.DATABASE_URL}?sslmode=verify-full`,
  enableChannelBinding: true,
  max: 4,
});
const names = Array.from({ length: 40 }, (_, index) => `item ${index}`);
await Promise.all(names.map((name) => pool.query({ name: "insert", text: INSERT, values: [name] })));
assert.deepEqual((await client.query("SELECT count(*)::int FROM items")).rows, [{ count: 40 }]);

const notification = once(client, "notification");
await pool.query("NOTIFY news, 'hello'");
assert.equal((await notification)[0].payload, "hello");

await assert.rejects(pool.query(INSERT, [process.env.PGPASSWORD]), {
  message: /placeholder was found in a parameter/,
});
assert.equal((await pool.query("SELECT 1")).rowCount, 1);
await Promise.all([pool.end(), client.end()]);
