"""Messages to tokens: `messages` reads them, `templates` writes them out, and `encoding` makes examples of them."""
