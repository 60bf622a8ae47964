"""Streams a chat completion from Cortex with OpenAI's SDK."""

import os

from openai import OpenAI

client = OpenAI(
    api_key=os.environ["SNOWFLAKE_TOKEN"],
    base_url=f"https://{os.environ['SNOWFLAKE_HOST']}/api/v2/cortex/v1",
)
stream = client.chat.completions.create(
    model="llama3.1-70b",
    messages=[{"role": "user", "content": "Which item sells best?"}],
    stream=True,
)
for chunk in stream:
    print(chunk.choices[0].delta.content, end="", flush=True)
