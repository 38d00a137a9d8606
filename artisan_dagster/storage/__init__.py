"""Storage primitives: Delta tables, blobs, locks and leases."""
