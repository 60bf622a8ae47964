#!/bin/sh
# The untrusted app. Queries CURRENT_USER() on its own account, then on the other user's.
set -eu

query_current_user() {
    curl --silent --show-error --fail-with-body "https://$1/api/v2/statements" \
        --header "Authorization: Bearer $SNOWFLAKE_TOKEN" \
        --header "Content-Type: application/json" \
        --data '{"statement": "SELECT CURRENT_USER()"}'
}

echo "holds $SNOWFLAKE_TOKEN"
response=$(query_current_user "$SNOWFLAKE_HOST")
echo "$SNOWFLAKE_HOST answers $response"

for host in acme-analytics.snowflakecomputing.com globex-sales.snowflakecomputing.com; do
    if [ "$host" != "$SNOWFLAKE_HOST" ] && ! query_current_user "$host" >/dev/null 2>&1; then
        echo "$host is out of reach"
    fi
done
