"""Hashes an operation's code, and serializes it for workers."""
