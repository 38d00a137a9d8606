"""Plans, steps, composites and the validation of their wiring."""
