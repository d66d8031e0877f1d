"""The compiled `batch_mover` of each module or DataModule, and what its counting has learnt about lists."""

import weakref
from typing import Any

from batchmove._mover import checked_mover, engine_of


class Rules:
    def __init__(self, given: Any) -> None:
        self.given = given
        self.mover = checked_mover("batch_mover", given)
        self.splitting = engine_of(self.mover).new_splitting()


_RULES: dict[int, Rules] = {}  # by the id of the owner, so that they are never pickled or copied with it


def rules_of(owner: Any) -> Rules:
    """They last as long as the owner, or until it is given another `batch_mover`."""
    given, rules = owner.batch_mover, _RULES.get(id(owner))
    if rules is not None and rules.given is given:
        return rules
    new = Rules(given)
    if rules is None:
        weakref.finalize(owner, _RULES.pop, id(owner), None)
    _RULES[id(owner)] = new
    return new
