"""Tables of rows: system columns, row keys and schemas."""
