"""All installed models: the configured one, and those that the stores hold."""

import difflib
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from pathlib import Path

from moe_engine.errors import UserError
from moe_engine.model_file.shards import is_model_name, shard_paths
from moe_gateway.library.catalogue import SHORT_NAMES
from moe_gateway.library.entry import Entry, described
from moe_gateway.library.hub_cache import hub_cache_models
from moe_gateway.library.llama_cache import llama_cache_models
from moe_gateway.library.lm_studio_store import lm_studio_models
from moe_gateway.library.ollama_store import ollama_models
from moe_gateway.library.own_store import entry_for, own_models

Store = Callable[[], Iterable[Entry]]  # opens no model, and nothing on the disk makes it raise

# Where two use one name, the earlier has it.
STORES: tuple[Store, ...] = (
    own_models,
    ollama_models,
    lm_studio_models,
    hub_cache_models,
    llama_cache_models,
)
CONFIGURED = "configured"


def configured_entry(path: Path, alias: str, given: str = "") -> Entry:
    """The entry for the file of `model.path`, which was `given` as that, and for `model.alias`. It
    has its file's name, unless it was given by its owner's or is a nameless blob."""
    own = entry_for(path, CONFIGURED)
    holders = Library().holders_of(path)
    names = [alias, *(e.name for e in holders if e.is_foreign and e.is_named(given))]
    if not is_model_name(path.name):
        names += (entry.name for entry in holders)
    return _renamed(reduce(_merged, holders, own), next(filter(None, names), own.name))


class Library:
    """Its methods wait for the disk, and any thread may call them. A bad file is an entry with a
    `problem`."""

    def __init__(self, configured: Entry | None = None, stores: Sequence[Store] = STORES) -> None:
        self._configured = configured
        self._stores = stores

    def entries(self) -> list[Entry]:
        """Every model, the configured one first."""
        return list(map(described, self.found()))

    def find(self, name: str) -> Entry | None:
        """The model with this name, or else with this alias. The name is only ever compared with
        others, so it may come from a request."""
        entry = self.locate(name)
        return entry and described(entry)

    def locate(self, name: str) -> Entry | None:
        """As `find`, without reading the model's header."""
        return _meant_by(name, self.found())

    def names_of(self, entry: Entry) -> list[str]:
        """Its name, and those of its aliases that mean no other model."""
        entries = self.found()
        meant = {name: _meant_by(name, entries) or entry for name in (entry.name, *entry.aliases)}
        return [name for name, model in meant.items() if model.path == entry.path]

    def holders_of(self, path: Path) -> list[Entry]:
        """Each store's own entries for this file."""
        file = file_of(path)
        return [entry for entry in self._in_stores() if file_of(entry.path) == file]

    def found(self) -> list[Entry]:
        """As `entries`, without reading headers. A file that several stores lead to is listed
        once, under all its names."""
        by_file: dict[str, Entry] = {}
        configured = self._configured
        first = [configured] if configured and os.path.lexists(configured.path) else []
        for entry in (*first, *self._in_stores()):
            file = file_of(entry.path)
            by_file[file] = _merged(by_file[file], entry) if file in by_file else entry
        return list(_with_distinct_names(by_file.values()))

    def _in_stores(self) -> Iterator[Entry]:
        return (entry for store in self._stores for entry in store())


def no_such_model(name: str) -> UserError:
    remedy = "`moe-ctl list` shows the names"
    for near in difflib.get_close_matches(name[:200].lower(), SHORT_NAMES, n=1, cutoff=0.8):
        remedy += f", and `moe-ctl pull {near}` downloads that model"
    return UserError(f"no model is named {name[:200]!r}; {remedy}")


def file_of(path: Path) -> str:
    """The same for every path that leads to one model."""
    return os.path.realpath((shard_paths(path) or [path])[0])


def _meant_by(name: str, entries: Iterable[Entry]) -> Entry | None:
    fitting = [entry for entry in entries if entry.is_named(name)]
    return min(fitting, key=lambda entry: entry.distance_from(name), default=None)


def _merged(first: Entry, second: Entry) -> Entry:
    owner = second if first.origin == CONFIGURED else first
    known_as = (*first.known_as, second.name) if second.is_foreign else first.known_as
    merged = replace(
        first,
        origin=owner.origin,
        removal=owner.removal,
        aliases=(*first.aliases, second.name, *second.aliases),
        known_as=known_as,
    )
    return _renamed(merged, first.name)


def _renamed(entry: Entry, name: str) -> Entry:
    """The old name becomes an alias."""

    def others(names: Iterable[str]) -> tuple[str, ...]:
        return tuple(other for other in dict.fromkeys(names) if other != name)

    aliases = others((entry.name, *entry.aliases))
    return replace(entry, name=name, aliases=aliases, known_as=others(entry.known_as))


def _with_distinct_names(entries: Iterable[Entry]) -> Iterator[Entry]:
    """A model whose name is taken becomes NAME@ORIGIN. Another program's model also leaves the
    aliases of ours alone."""
    listed = set[str]()
    reserved = set[str]()
    for entry in entries:
        taken = listed | reserved if entry.is_foreign else listed
        if entry.name.casefold() in taken:
            marked = f"{entry.name}@{entry.origin}"
            names = itertools.chain([marked], (f"{marked}-{n}" for n in itertools.count(2)))
            entry = _renamed(entry, next(n for n in names if n.casefold() not in taken))
        listed.add(entry.name.casefold())
        if not entry.is_foreign:
            reserved.update(map(str.casefold, entry.aliases))
        yield entry
