"""The built-in handlers, a file per family, and the dispatch that chooses among them."""
