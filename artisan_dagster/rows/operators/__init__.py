"""The built-in row operators, and those that engines provide."""
