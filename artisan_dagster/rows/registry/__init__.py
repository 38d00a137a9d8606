"""Resolves operators by `name@version`, including allowlisted plugins."""
