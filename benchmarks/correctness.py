"""How many of the tests' zoo of batches each mover gets right."""

import common
import peers

import batchmove as bm
from tests import zoo

if __name__ == "__main__":
    common.parser(__doc__).parse_args()
    policy = [case for case in zoo.CASES if case.group in ("object", "inplace")]
    others = [case for case in zoo.CASES if case not in policy]
    rows = [
        [name, *(sum(zoo.judge(move, case) == "ok" for case in cases) for cases in (others, policy))]
        for name, move in ({"batchmove": bm.move} | peers.movers()).items()
        if move
    ]
    header = ["Mover", f"Of {len(others)} batches", f"Of {len(policy)} that are a matter of policy"]
    common.report("Batches moved whole and unchanged", header, rows)
