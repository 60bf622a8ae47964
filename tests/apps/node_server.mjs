// Serves the current Snowflake user as JSON.

import { createServer } from "node:http";
import snowflake from "snowflake-sdk";

const pool = snowflake.createPool(
  {
    account: process.env.SNOWFLAKE_ACCOUNT,
    username: process.env.SNOWFLAKE_USER,
    password: process.env.SNOWFLAKE_PASSWORD,
    warehouse: process.env.SNOWFLAKE_WAREHOUSE,
    database: process.env.SNOWFLAKE_DATABASE,
    schema: process.env.SNOWFLAKE_SCHEMA,
  },
  { max: 2 },
);

function runQuery(sqlText) {
  return pool.use(
    (connection) =>
      new Promise((resolve, reject) => {
        const complete = (error, _, rows) => (error ? reject(error) : resolve(rows));
        connection.execute({ sqlText, complete });
      }),
  );
}

createServer(async (_, response) => {
  try {
    response.end(JSON.stringify(await runQuery("SELECT CURRENT_USER()")));
  } catch (error) {
    response.writeHead(500).end(error.message);
  }
}).listen(3000, () => console.log("listening on port 3000"));
