"""The handlers for Python's own kinds of object and for users' types, and the dispatch that chooses among all."""
