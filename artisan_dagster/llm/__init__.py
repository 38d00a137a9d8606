"""Model endpoints, their credentials, the response cache and the model proxy."""
