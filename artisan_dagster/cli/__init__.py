"""The `artisan` command."""
