"""Time a 1080p screenshot against as many text tokens, and the image encoder against llama.cpp's.

First write a model and its projector:
    python -m benchmarks.standin model.gguf --size full --routing typical --mmproj mmproj.gguf
"""

from __future__ import annotations

import argparse
import base64
import io
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from benchmarks.command_line import profile_parser
from benchmarks.peer.small_card import small_card_environment
from benchmarks.profile.daemon import launch
from benchmarks.profile.profiles import PROFILES
from benchmarks.profile.session import Record, Session, open_session
from moe_engine.model_file.header import read_gguf
from moe_gateway.ctl.bench.client import Client

SCREEN = 1920, 1080
RESIZED = 1344, 768  # at the default limit on tokens
TRACE_STEPS = 3072  # prompts this far apart differ as tokens but route alike
ENGINES = ("ours", "peer")
ANNOUNCED = "weights from the disk, begun while the picture is decoded"
STREAMED = "weights from the disk, begun after that"
KEPT = "weights in memory"

Encode = Callable[[NDArray[np.uint8]], NDArray[np.float32]]
Lap = tuple[NDArray[np.float32], float]  # the rows, and the seconds from the pixels to them
Case = Callable[[NDArray[np.uint8]], Lap]


def screenshot(seed: int) -> Image.Image:
    """Lines of text beside a photograph's worth of noise. As a PNG it takes about 1 MB."""
    rng = np.random.default_rng(seed)
    image = Image.new("RGB", SCREEN, "white")
    draw = ImageDraw.Draw(image)
    for top in range(0, SCREEN[1], 18):
        draw.text((20, top), rng.bytes(90).hex(), "black")
    image.paste(Image.fromarray(rng.integers(256, size=(500, 600, 3), dtype=np.uint8)), (1300, 40))
    return image


def data_url(image: Image.Image) -> str:
    file = io.BytesIO()
    image.save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def ask_about(client: Client, image: Image.Image) -> tuple[float, int]:
    """The seconds until the first token, and the prompt's tokens."""
    content = [{"type": "image_url", "image_url": {"url": data_url(image)}}]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 1}
    start = time.perf_counter()
    with client.open("/v1/chat/completions", body) as response:
        tokens = json.load(response)["usage"]["prompt_tokens"]
    return time.perf_counter() - start, tokens


def against_text(session: Session, record: Record) -> None:
    options = session.options
    settings = PROFILES[options.profile].settings() | {"model.mmproj": options.mmproj.resolve()}
    if options.multiprocessors:
        settings["engine.multiprocessor_limit"] = options.multiprocessors
    vocabulary = read_gguf(options.model).tensors["token_embd.weight"].shape[0]
    with launch(session, {key: str(value) for key, value in settings.items()}, record) as daemon:
        client = daemon.client
        laps = itertools.count(1)

        def text_seconds(tokens: int) -> float:
            first = next(laps) * (TRACE_STEPS + 1)
            prompt = [(first + index) % vocabulary for index in range(tokens)]
            return client.complete(prompt, 1, {"temperature": 0}).first_token_seconds

        with daemon.program.deadline(session.seconds_for_step()):
            text_seconds(1024)
            record["first_image_seconds"], tokens = ask_about(client, screenshot(0))
            pairs = [
                (text_seconds(tokens), ask_about(client, screenshot(1 + repeat))[0])
                for repeat in range(options.repeats)
            ]
    text, image = map(statistics.median, zip(*pairs, strict=True))
    record |= {"tokens": tokens, "text_seconds": text, "image_seconds": image, "pairs": pairs}
    session.say(
        f"{tokens:,} tokens: text {text:.2f} s, screenshot {image:.2f} s, which adds "
        f"{image - text:.2f} s; the first screenshot took {record['first_image_seconds']:.2f} s"
    )


def timed(encode: Encode, rgb: NDArray[np.uint8]) -> Lap:
    start = time.perf_counter()
    rows = encode(rgb)
    return rows, time.perf_counter() - start


@contextmanager
def our_encoder(options: argparse.Namespace) -> Iterator[dict[str, Case]]:
    from tests.support.engine.driver import running
    from tests.support.engine.images import encoded
    from tests.support.gateway.lone_decoder import decode

    profile = PROFILES[options.profile]
    with running(
        options.model,
        "cuda" if profile.vram else "cpu",
        projector_path=str(options.mmproj),
        ram_limit=profile.ram,
        vram_limit=profile.vram,
        threads=profile.threads,
        multiprocessor_limit=options.multiprocessors,
    ) as engine:
        encoder = engine.image_encoder
        if not encoder:
            sys.exit(engine.notes[-1])
        url = data_url(screenshot(0))

        def rest() -> None:
            """Gives the experts all memory, as idle time does, so that each lap must borrow."""
            engine.ram.refill()
            while engine.runner.warm():
                pass

        def announced(rgb: NDArray[np.uint8]) -> Lap:
            """The clock starts when the picture is decoded, whatever the engine is then doing."""
            rest()
            has_begun = threading.Event()
            with ThreadPoolExecutor(1) as gateway:
                decoding = gateway.submit(decode, url, has_begun.set)
                decoding.add_done_callback(lambda _: has_begun.set())  # it may fail first
                has_begun.wait()
                encoder.read_ahead()
                start = decoding.result()
            rows = encoded(encoder, rgb)
            return rows, time.perf_counter() - start

        def unannounced(rgb: NDArray[np.uint8], keep: bool = False) -> Lap:
            rest()
            return timed(partial(encoded, encoder, keep=keep), rgb)

        yield {ANNOUNCED: announced, STREAMED: unannounced, KEPT: partial(unannounced, keep=True)}


@contextmanager
def peer_encoder(options: argparse.Namespace) -> Iterator[dict[str, Case]]:
    from tests.support.references import llama_library, llama_vision

    profile = PROFILES[options.profile]
    if profile.vram and not llama_library.lc.llama_supports_gpu_offload():
        sys.exit("this llama-cpp-python has no CUDA; build it with benchmarks/peer/build_cuda.sh")
    with (
        llama_library.load(options.model, "cpu", mmap=True, repack=False) as model,
        llama_vision.open_vision(
            options.mmproj, model, profile.threads, bool(profile.vram)
        ) as vision,
    ):
        yield {KEPT: partial(timed, vision.rows)}


def time_encoder(options: argparse.Namespace) -> None:
    """Runs in a process of its own, and leaves its rows and its times in `options.out`."""
    rgb = np.asarray(screenshot(0).resize(RESIZED))
    medians = {}
    rows = []
    with (our_encoder if options.engine == "ours" else peer_encoder)(options) as cases:
        for case, run in cases.items():
            # The first may compile, or read the weights.
            outputs, seconds = zip(*(run(rgb) for _ in range(1 + options.repeats)), strict=True)
            medians[case] = statistics.median(seconds[1:] or seconds)
            rows.append(outputs[-1])
    assert all(np.array_equal(each, rows[0]) for each in rows), "the cases' rows differ"
    np.savez(options.out, rows=rows[0], seconds=json.dumps(medians))


def against_peer(session: Session, record: Record) -> None:
    options = session.options
    rows = {}
    with tempfile.TemporaryDirectory() as folder, session.log.open("ab") as log:
        for engine in ENGINES:
            env = dict(os.environ)
            if engine == "peer" and options.multiprocessors:
                env |= small_card_environment(options.multiprocessors, Path(folder))
            out = Path(folder, f"{engine}.npz")
            command = [sys.executable, "-m", "benchmarks.images", *sys.argv[1:]]
            command += ["--engine", engine, "--out", str(out)]
            seconds = session.seconds_for_step()
            subprocess.run(command, env=env, stdout=log, stderr=log, timeout=seconds, check=True)
            with np.load(out) as results:
                rows[engine] = results["rows"]
                record[f"{engine}_seconds"] = medians = json.loads(str(results["seconds"]))
            for case, median in medians.items():
                session.say(f"encoder, {engine}, {case}: {median:.3f} s")
    difference = np.linalg.norm(rows["ours"] - rows["peer"]) / np.linalg.norm(rows["peer"])
    record["relative_difference"] = float(difference)
    session.say(f"their {len(rows['ours']):,} rows differ by {difference:.1e}")


COMPARISONS = {"screenshot": against_text, "encoder": against_peer}


def parse_options() -> argparse.Namespace:
    parser = profile_parser("images", __doc__)
    add = parser.add_argument
    add("--mmproj", type=Path, required=True)
    add("--out", type=Path, default=Path("build/images.json"), help="a .log goes beside it")
    add("--only", choices=COMPARISONS)
    add("--repeats", type=int, default=3)
    add("--step-seconds", type=float, default=300, help="limit for each launch and each run")
    add("--total-seconds", type=float, default=float("inf"), help="limit for everything")
    add("--engine", choices=ENGINES, help=argparse.SUPPRESS)
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    if options.engine:
        return time_encoder(options)
    session, _ = open_session(options)
    for name in [options.only] if options.only else COMPARISONS:
        record = session.results.setdefault(name, {})
        with session.step(name, record):
            COMPARISONS[name](session, record)
    session.save()
    print(f"Written to {options.out}")
    sys.exit(session.failed)


if __name__ == "__main__":
    main()
