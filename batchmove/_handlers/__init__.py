"""How each of Python's and torch's own kinds of object comes apart and goes back together.

`type(obj)(items)` rebuilds a dict, but not a named tuple, a frozen dataclass or a `defaultdict`. So each kind has a
handler, and `dispatch.py` picks the one for a type. Other libraries' types are in `_integrations`.
"""
