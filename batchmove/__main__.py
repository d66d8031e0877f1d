"""`python -m batchmove doctor`, which must run even where torch cannot be imported."""

import argparse
import sys

from batchmove._diagnostics import doctor


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m batchmove")
    commands = parser.add_subparsers(dest="command", required=True)
    check = commands.add_parser("doctor", help="check the installation; exits with 1 on a problem")
    check.add_argument("--json", action="store_true", help="print the findings as JSON")
    return doctor.run(parser.parse_args().json)


if __name__ == "__main__":
    sys.exit(main())
