"""The flags of `edgeproof compare`. Like the parser, it imports only the standard library."""

from argparse import ArgumentParser


def compare_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("old", metavar="OLD", help="the folder of the run to hold the other against, or its result as JSON")
    add("new", metavar="NEW", help="the same, of the run in question")
    add("--max-slowdown", metavar="PERCENT", help="exit with 1 if a row is shown to be slower by more (default: 5%%)")
    add("--drift", metavar="PERCENT", help="the least drift between two runs to allow for (default: 5%%)")
    add("--format", default="text", metavar="FORMAT", help="text (default), json, markdown or junit")
