"""`python -m tests.support.fuzzing.fuzz SECONDS [TARGET]...`. Failing inputs land in findings/."""

import logging
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import atheris

import moe_engine._native  # noqa: F401

# Only that module needs the editable install's finder, which would hide the others from atheris.
sys.meta_path[:] = [finder for finder in sys.meta_path if "ScikitBuild" not in repr(finder)]

with atheris.instrument_imports(include=["moe_engine", "moe_gateway"]):
    from tests.support.fuzzing.target import JsonTarget
    from tests.support.fuzzing.targets import TARGETS

FINDINGS = Path(__file__).with_name("findings")
LONGEST_JSON = 1 << 17


def fuzz(name, seconds, folder):
    """Ends the process."""
    target = TARGETS[name](folder)
    corpus = folder / "corpus"
    corpus.mkdir()
    for number, seed in enumerate(target.seeds):
        (corpus / str(number)).write_bytes(seed)
    flags = [f"-artifact_prefix={FINDINGS}/{name}-", f"-max_total_time={seconds}"]
    flags += ["-timeout=20", "-rss_limit_mb=2048"]
    options = {}
    if isinstance(target, JsonTarget):
        flags += [f"-max_len={LONGEST_JSON}", "-mutate_depth=2"]
        options = _by_values(target.mutator())
    elif words := target.words():
        escaped = ("".join(f"\\x{byte:02x}" for byte in word.encode()[:64]) for word in words)
        (folder / "words").write_text("".join(f'"{word}"\n' for word in escaped))
        flags.append(f"-dict={folder / 'words'}")

    def attempt(data):
        """Returns nothing, because libFuzzer gives a result a meaning of its own."""
        target.accepts(data)

    logging.disable(logging.WARNING)
    atheris.Setup([name, str(corpus), *flags], attempt, **options)
    atheris.Fuzz()


def _by_values(mutator):
    def mutate(data, most_bytes, seed):
        changed = mutator(data, random.Random(seed))
        return changed if len(changed) <= most_bytes else data

    return {"custom_mutator": mutate}


def fuzz_each(seconds, names):
    """Gives each a process, and returns those that failed."""
    command = [sys.executable, "-m", __spec__.name, seconds]
    return [name for name in names if subprocess.run([*command, name]).returncode]


if __name__ == "__main__":
    seconds, *names = sys.argv[1:]
    if len(names) == 1:
        with tempfile.TemporaryDirectory() as folder:
            fuzz(names[0], seconds, Path(folder))
    elif failed := fuzz_each(seconds, names or TARGETS):
        sys.exit(f"These failed: {', '.join(failed)}")
