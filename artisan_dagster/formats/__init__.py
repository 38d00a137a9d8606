"""Parsers and writers of CSV, JSON and Parquet, with text decoding and decompression."""
