"""CSV and TSV: one tokenizer, under a lenient and a lossless typing policy."""
