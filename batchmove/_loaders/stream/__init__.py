"""`IterableLoader`: any source of batches, shared out among the ranks and resumed.

A dataset has rows that can be planned beforehand. A stream has only its batches, in the order in which it gives them,
so it must be read to be shared out, and read again to be resumed. `epochs.py` puts each epoch together from these:

| File | Job |
| --- | --- |
| `dealing.py` | Whether the ranks have one source, which is then dealt out |
| `sharing.py` | What follows from that, such as the length |
| `seeds.py` | How the source is seeded |
| `reader.py` | Bringing it to a place in an epoch |
| `share.py` | One rank's batches of it |
| `even_steps.py` | Evening out the ranks' steps |
| `log.py` | What the state holds about it |
"""
