"""Times every feature through every interface, against a plain Python baseline."""
