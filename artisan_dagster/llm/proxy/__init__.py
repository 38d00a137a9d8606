"""The model proxy: adds the API key to every model request, retries it, and caches the reply."""
