"""Shows the best-selling item."""

import streamlit as st

connection = st.connection("snowflake")
sales = connection.query(
    "SELECT ITEM, SUM(AMOUNT)::INT AS TOTAL FROM SALES GROUP BY ITEM ORDER BY TOTAL DESC"
)
st.title("Sales")
st.metric("Best seller", f"{sales.ITEM[0]} ({sales.TOTAL[0]})")
st.dataframe(sales)
