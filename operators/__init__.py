"""This workspace's operations and pipelines. They use only the public API."""
