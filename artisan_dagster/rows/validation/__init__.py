"""Invokes a row operator, and validates that its result accounts for every row."""
