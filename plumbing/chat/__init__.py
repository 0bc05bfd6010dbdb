"""Turns messages into tokens: `messages` reads them, `templates` renders them, and `encoding` makes the examples."""
