"""The operators server: `OperatorService`, and its HTTP and MCP interfaces."""
