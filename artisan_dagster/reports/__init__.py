"""Reads a store for people: tables, lineage, graphs and exports. Nothing here writes to it."""
