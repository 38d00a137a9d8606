"""Row operators and recipes as pipeline steps."""
