"""`python -m tests.wild [-v] [--only OP,OP] [NAME ...]` prints the verdicts on each real batch, and their counts."""

import argparse
import collections
import json
import sys

from tests.wild import batches  # noqa: F401 - fills CASES
from tests.wild.case import CASES
from tests.wild.isolation import isolated, prepare

OPS = [
    "meta",
    "sim",
    "pin",
    "cast",
    "size",
    "split",
    "advice",
    "concat",
    "undo",
    "worker",
    "prefetch",
    "describe",
    "L.meta",
    "L.sim",
    "L.size",
]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*")
    parser.add_argument(
        "-n",
        type=int,
        default=4,
        choices=range(2, 9),
        help="with 2, padded halves differ from the truth in their padding",
    )
    parser.add_argument("-v", action="store_true")
    parser.add_argument("--only")
    parser.add_argument("--json")
    args = parser.parse_args()
    prepare()
    rows = {}
    print(f"{'':28}", *(f"{op:8}" for op in OPS), "copies bm/L", flush=True)
    for name in CASES:
        if args.names and not name.startswith(tuple(args.names)):
            continue
        row = rows[name] = isolated(name, args.n, args.only and args.only.split(","))
        if "skipped" in row:
            print(f"{name:28} skipped: {row['skipped']}", flush=True)
            continue
        print(f"{name:28}", *(f"{row['results'].get(op, '-')[0]:8}" for op in OPS), row["copies"], flush=True)
        for op, (verdict, detail) in row["results"].items() if args.v else ():
            if verdict not in ("ok", ""):
                print(f"      {op}: {' '.join(detail.split())[:330]}")
        for text in row["warnings"] if args.v else ():
            print(f"      warning in {text[:200]}")
        sys.stdout.flush()
    for op in OPS:
        print(
            f"{op:9}",
            dict(collections.Counter(r["results"][op][0] for r in rows.values() if op in r.get("results", ()))),
        )
    if args.json:
        with open(args.json, "w") as file:
            json.dump(rows, file, indent=1)


if __name__ == "__main__":
    main()
