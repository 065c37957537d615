"""What the commands print in the same way."""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from typing import Any

from typer import Exit

from moe_gateway.terminal import printable

JSON_VERSION = 1


def print_json(fields: Mapping[str, Any]) -> None:
    """Prints the answer to `--json`."""
    print(json.dumps({"version": JSON_VERSION, **fields}, indent=2))


def report_checks(checks: Iterable[Any], as_json: bool) -> None:
    """Prints `check`'s results or `doctor`'s findings as they come. Exits with 1 if one failed."""
    listed = []
    for check in map(dataclasses.asdict, checks):
        listed.append(check)
        if not as_json:
            lines = [f"{check['verdict']:<6}{check['check']:<12}{check['detail']}"]
            lines += [f"{'':<18}-> {check['remedy']}"] if check.get("remedy") else []
            print(*map(printable, lines), sep="\n", flush=True)
    if as_json:
        print_json({"checks": listed})
    if any(check["verdict"] == "fail" for check in listed):
        raise Exit(1)
