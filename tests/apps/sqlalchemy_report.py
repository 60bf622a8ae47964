"""Prints the user and role of a SQLAlchemy connection."""

import os

from sqlalchemy import create_engine, text

url = (
    f"snowflake://{os.environ['SNOWFLAKE_USER']}:{os.environ['SNOWFLAKE_PASSWORD']}"
    f"@{os.environ['SNOWFLAKE_ACCOUNT']}/{os.environ['SNOWFLAKE_DATABASE']}"
    f"/{os.environ['SNOWFLAKE_SCHEMA']}?warehouse={os.environ['SNOWFLAKE_WAREHOUSE']}"
)
engine = create_engine(url)
with engine.connect() as connection:
    user = connection.scalar(text("SELECT CURRENT_USER()"))
    role = connection.scalar(text("SELECT CURRENT_ROLE()"))
engine.dispose()
print(f"{user} as {role}")
