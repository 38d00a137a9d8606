"""Row operators: dataset curation that records an event for every dropped or changed row."""
