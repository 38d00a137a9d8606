"""Records, identity, errors and redaction, which every other layer uses."""
