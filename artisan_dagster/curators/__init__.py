"""The built-in curators."""
