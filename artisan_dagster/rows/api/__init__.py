"""What the author of a row operator uses."""
