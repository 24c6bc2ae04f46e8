"""The gradient tape."""
