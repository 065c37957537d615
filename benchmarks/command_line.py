"""What the benchmarks of one model in one profile share of their command lines."""

from __future__ import annotations

import argparse
import json
from collections.abc import Callable
from pathlib import Path

from benchmarks.profile.profiles import PROFILES
from moe_engine.errors import UserError


def profile_parser(name: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=f"python -m benchmarks.{name}",
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("profile", choices=PROFILES)
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--multiprocessors", type=int, help="of the card; 16 imitates a laptop's")
    return parser


def report(
    parser: argparse.ArgumentParser, measure: Callable[[argparse.Namespace], object]
) -> None:
    """Prints the figures as JSON, or exits with the reason why there are none."""
    try:
        print(json.dumps(measure(parser.parse_args()), indent=1))
    except UserError as error:
        raise SystemExit(str(error)) from None
