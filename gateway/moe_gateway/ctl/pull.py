"""`moe-ctl pull`."""

import json
import os
import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from moe_gateway.catalogue import STARTER_NAME, parse_name
from moe_gateway.config import folders
from moe_gateway.ctl.settings import AsJson
from moe_gateway.terminal import printable


def pull(
    name: Annotated[str, Argument(help="qwen3.6, starter, or OWNER/REPOSITORY[:QUANT].")],
    to: Annotated[Path | None, Option(help="A folder other than the models folder.")] = None,
    as_json: AsJson = False,
) -> None:
    """Download a model and check it. Run it again to resume."""
    folder = Path(os.path.expanduser(to)).absolute() if to else folders.models_dir()
    if name.strip().lower() == STARTER_NAME:
        from moe_gateway.starter import ensure_starter_model

        files = [ensure_starter_model(folder)]
    else:
        from moe_gateway import hub

        files = hub.pull(*parse_name(name), folder)
    if as_json:
        return print(json.dumps({"version": 1, "files": list(map(str, files))}, indent=2))
    first = str(files[0])
    if len(files) > 1:
        whole = first.rpartition("-00001-of-")[0] + ".gguf"
        step = "Join the shards with", ["llama-gguf-split", "--merge", first, whole]
    else:
        step = "Serve it with", ["moe-gateway", "--model", first]
    print(*map(printable, (*map(str, files), f"{step[0]}: {shlex.join(step[1])}")), sep="\n")
