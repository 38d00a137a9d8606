"""Data-Juicer: its text filters, its exact deduplicator and its model-free text mappers."""
