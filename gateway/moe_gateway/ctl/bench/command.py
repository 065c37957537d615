"""`moe-ctl bench`."""

import os
import sys
from typing import Annotated

from typer import Argument, Option

from moe_gateway.ctl.output import print_json


def bench(
    url: Annotated[
        str, Argument(help="Any OpenAI-compatible server. Default: the configured moe-gateway.")
    ] = "",
    model: Annotated[str, Option(help="Default: the first that the server lists.")] = "",
    api_key: Annotated[str, Option(help="The server's key, if it has one.")] = "",
    prompt: Annotated[
        int | None,
        Option(min=1, max=1 << 20, help="Tokens in each prompt: 8192, or 12000 in a conversation."),
    ] = None,
    decode: Annotated[int, Option(min=3, max=1 << 20, help="Generated tokens to time.")] = 384,
    repeats: Annotated[int, Option(min=1, help="Runs, each with its own prompt.")] = 3,
    conversation: Annotated[
        bool, Option("--conversation", help="Time an agent's conversation of eleven turns.")
    ] = False,
    token_ids: Annotated[
        bool, Option("--token-ids", help="Send consecutive token ids instead of Python code.")
    ] = False,
    as_json: Annotated[bool, Option("--json", help="Print every run's figures.")] = False,
) -> None:
    """Measure a running server's prompt and decoding speed."""
    from moe_gateway.ctl.bench.client import Client
    from moe_gateway.ctl.bench.conversation import FIRST_PROMPT, Lengths, converse
    from moe_gateway.ctl.bench.prompts import CodePrompts, NewCountingPrompts, Prompts
    from moe_gateway.ctl.bench.report import conversation_report, report
    from moe_gateway.ctl.bench.traffic import measure_ceilings
    from moe_gateway.ctl.bench.workload import Workload, medians, run, wait_until_warm, warm_up

    if not url:  # the configured key is sent to the configured server only
        from moe_gateway.client.locate import configured_gateway

        gateway = configured_gateway(None)
        url = gateway.url
        api_key = api_key or gateway.key
    client = Client(url, api_key)
    client.model = model or client.first_model()
    prompt = prompt or (FIRST_PROMPT if conversation else Workload.prompt)
    workload = Workload(prompt, settle=decode // 3, decode=decode, follow_up=min(256, prompt))
    prompts: Prompts = NewCountingPrompts() if token_ids else CodePrompts()
    print("Warming up", file=sys.stderr)
    wait_until_warm(client)
    warm_up(client, NewCountingPrompts(first=384) if token_ids else prompts, workload)
    runs = []
    for number in range(1, repeats + 1):
        print(f"Run {number} of {repeats}", file=sys.stderr)
        if conversation:
            runs.append(converse(client, prompts, Lengths(prompt)))
        else:
            runs.append(run(client, prompts, workload))
    path = client.status().get("model", {}).get("path", "")
    ceilings = measure_ceilings(path) if client.is_local and os.path.isfile(path) else {}
    median = medians(runs)
    if as_json:
        result = {"model": client.model, "median": median, "ceilings": ceilings, "runs": runs}
        print_json(result)
    else:
        print(conversation_report(median) if conversation else report(median, ceilings))
