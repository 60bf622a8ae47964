"""Uploads a data frame and a file with Snowpark, and prints the outcome."""

import os
from pathlib import Path

import pandas as pd
from snowflake.snowpark import Session

parameters = ["account", "user", "password", "warehouse", "database", "schema"]
settings = {name: os.environ[f"SNOWFLAKE_{name.upper()}"] for name in parameters}

with Session.builder.configs(settings).create() as session:
    sales = pd.DataFrame({"ITEM": ["tea", "jam"], "AMOUNT": [3, 5]})
    session.write_pandas(sales, "SALES")
    Path("notes.txt").write_text("restock tea")
    [upload] = session.file.put("notes.txt", session.get_session_stage(), auto_compress=False)
    print(session.sql("SELECT CURRENT_USER()").collect()[0][0], upload.status)
