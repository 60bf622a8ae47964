// Runs each step in its arguments with Snowflake's Node driver; prints the results.

import { mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { promisify } from "node:util";

import snowflake from "snowflake-sdk";

snowflake.configure({ logLevel: "OFF" });
const connection = snowflake.createConnection();
await promisify(connection.connect).call(connection);

/** @param {import("snowflake-sdk").StatementOption} options */
function execute(options) {
  return new Promise((resolve, reject) => {
    connection.execute({
      ...options,
      complete: (error, statement, rows) => (error ? reject(error) : resolve({ statement, rows })),
    });
  });
}

/** @param {import("snowflake-sdk").StatementOption} options */
async function fetchFirstValue(options) {
  const { rows } = await execute(options);
  return Object.values(rows[0])[0];
}

const steps = {
  binds: () => fetchFirstValue({ sqlText: "SELECT ?", binds: ["bound"] }),
  heartbeat: () => connection.isValidAsync(),
  chunks: async () => (await execute({ sqlText: "SELECT * FROM CHUNKS(1, 3, 100)" })).rows.length,

  async async() {
    const { statement } = await execute({ sqlText: "SELECT 'later'", asyncExec: true });
    const results = await connection.getResultsFromQueryId({ queryId: statement.getQueryId() });
    return (await results.streamRows().toArray())[0].C1;
  },

  async cancel() {
    const { statement } = await execute({ sqlText: "SELECT SYSTEM$WAIT(600)", asyncExec: true });
    const before = await connection.getQueryStatus(statement.getQueryId());
    await promisify(statement.cancel).call(statement);
    return [before, await connection.getQueryStatus(statement.getQueryId())];
  },

  async "put-and-get"() {
    mkdirSync("down");
    writeFileSync("report.csv", "a,b\n1,2\n");
    await execute({ sqlText: `PUT file://${process.cwd()}/report.csv @~` });
    await execute({ sqlText: `GET @~/report.csv file://${process.cwd()}/down` });
    return readFileSync("down/report.csv", "utf8");
  },

  async "large-binds"() {
    const binds = Array.from({ length: 2000 }, (_, number) => [number, "text"]);
    await execute({ sqlText: "INSERT INTO T VALUES (?, ?)", binds });
    return true;
  },
};

const results = [];
for (const step of process.argv.slice(2)) {
  const result = step in steps ? steps[step]() : fetchFirstValue({ sqlText: step });
  results.push(await result.catch((error) => ({ error: error.message })));
}
await promisify(connection.destroy).call(connection);
console.log(JSON.stringify(results));
