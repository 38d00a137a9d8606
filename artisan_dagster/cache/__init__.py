"""Cache keys (`key_spec.py`, then `keys.py`), cache lookup and miss reasons."""
