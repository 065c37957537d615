"""Starts sequences from checkpoints, and makes checkpoints of sequences."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from moe_engine._native import PAGE_TOKENS
from moe_engine.cache_folder.erasure import UNUSED_SECONDS
from moe_engine.cache_folder.notices import DropNotices
from moe_engine.checkpoints.blobs import Blob, discard_unused
from moe_engine.checkpoints.disk_tier import DiskTier
from moe_engine.checkpoints.memory_tiers import MemoryTiers
from moe_engine.checkpoints.tree import Checkpoint, PrefixTree, Tokens
from moe_engine.host.private_files import Unusable
from moe_engine.memory.arena import Arena, OutOfMemory
from moe_engine.memory.base import Block
from moe_engine.protocol import Owner
from moe_engine.runner.sequences import Sequence, Sequences, pages_for

IDLE_VRAM_SHARE = 16  # once a request starts, other conversations keep 1/16 of the experts' VRAM
SPARE_STATES = 2  # a turn takes a snapshot, and moves the last turn's state out of VRAM
MOST_SESSIONS = 16  # that one checkpoint belongs to


@dataclass(eq=False)
class Lease:
    """A running sequence, and what it shares with the cache."""

    owner: Owner
    has_state: bool  # in its checkpoints, which then serve only at their ends
    sequence: Sequence = field(default_factory=Sequence)
    shared: list[Blob] = field(default_factory=list)  # its first pages, all of them full
    snapshots: dict[int, Blob] = field(default_factory=dict)  # that the next step fills
    cached_tokens: int = 0
    dropped: bool = False  # its session is, so it leaves no checkpoints


class PromptCache:
    def __init__(
        self,
        sequences: Sequences,
        state_bytes: int,
        tree: PrefixTree,
        memory_tiers: MemoryTiers,
        disk_tier: DiskTier | None,
        notices: DropNotices | None,
    ) -> None:
        self.tree = tree
        self.memory_tiers = memory_tiers
        self.disk_tier = disk_tier
        self.changes = 0  # counts whatever may change what is due to be saved
        self._sequences = sequences
        self._device = memory_tiers.device
        self._ram = memory_tiers.ram
        self._page_bytes = sequences.pages.page_bytes
        self._state_bytes = state_bytes  # of a checkpoint: a sequence's, or none
        self._leases: list[Lease] = []
        self._notices = notices
        self._fitted = 0  # `changes`, when `tend` last kept the budgets

    def open(self, owner: Owner, tokens: list[int], request: int | None = None) -> Lease:
        """Starts a sequence from the longest cached prefix of these tokens. Raises OutOfMemory.
        `request` is the id of one that may have been suspended."""
        if self.disk_tier:
            self.disk_tier.open()
        self.heed_notices()
        wanted = np.array(tokens, np.int32)
        while True:
            lease = Lease(owner, bool(self._state_bytes))
            self._leases.append(lease)
            try:
                lease.cached_tokens = self._begin(lease, wanted)
                lease.sequence.tokens = tokens[: lease.cached_tokens]
            except Unusable:
                self.close(lease, keep=False)
                continue
            except OutOfMemory:
                self.close(lease, keep=False)
                raise
            for checkpoint in self._stop_waiting(request):
                if checkpoint.transient and not checkpoint.waiting:
                    self.memory_tiers.let_go(checkpoint)
            self._protect()
            if not owner.disposable:
                for_experts = self._device.arena.capacity_bytes
                self.memory_tiers.leave_vram(max(for_experts, 0) // IDLE_VRAM_SHARE)
            return lease

    def plan_snapshots(self, lease: Lease, lengths: Iterable[int], spare: int) -> dict[int, int]:
        """`Feed.snapshots` for as many of these as the budget allows while the device keeps
        `spare` bytes. Call `keep_snapshots` or `close` after the step."""
        ram = self._ram
        addresses = dict[int, int]()
        self._return_snapshots(lease)  # of a step that was taken back
        if not self._state_bytes:
            return addresses
        for length in lengths:
            blob = Blob(self._state_bytes, is_page=False, readers=1)
            nbytes = blob.nbytes * (len(addresses) + 1)
            if not self.memory_tiers.fit_in_budget(nbytes, lease.owner.disposable):
                break
            if ram is self._device and ram.arena.available_bytes < blob.nbytes + spare:
                break
            try:
                addresses[length] = self._place_snapshot(blob, spare)
            except OutOfMemory:
                break
            lease.snapshots[length] = blob
        return addresses

    def keep_snapshots(self, lease: Lease, preamble: int) -> None:
        """Makes checkpoints of the snapshots that a step has filled. Those at positions up to
        `preamble` are likely to serve other conversations."""
        if not lease.dropped:
            for length, state in sorted(lease.snapshots.items()):
                with contextlib.suppress(OutOfMemory):
                    checkpoint = self._add(lease, length, state, length <= preamble, last=False)
                    checkpoint.transient = False
        self._return_snapshots(lease)
        self._settle()

    def close(self, lease: Lease, keep: bool) -> None:
        """Ends a lease. With `keep`, its whole sequence becomes a checkpoint, without a copy."""
        self._end(lease, keep)
        self._settle()
        self._leases.remove(lease)

    def suspend(self, lease: Lease, request: int) -> None:
        """Closes the lease of a request that will soon go on. Until its next `open`, or `abandon`,
        its checkpoint is outside the budgets and is the last to give up its memory."""
        if checkpoint := self._end(lease, keep=True, transient=True):
            checkpoint.waiting.add(request)
        self._settle()
        self._leases.remove(lease)

    def abandon(self, request: int) -> None:
        """Makes a suspended request's checkpoint an ordinary one. No memory moves."""
        for checkpoint in self._stop_waiting(request):
            checkpoint.transient = False
            self.changes += 1

    def reclaim(self, device: Arena, nbytes: int, gently: bool = False) -> None:
        """Moves idle checkpoints down a tier, until `nbytes` are available in `device`."""
        tier = self._device if device is self._device.arena else self._ram
        self.memory_tiers.reclaim(tier, nbytes, gently)

    def prepare(self) -> None:
        """Pins RAM for the next turn's states while nobody waits: 18 ms each for Qwen3.6."""
        ram = self._ram
        nbytes = self._state_bytes
        if not nbytes or ram is self._device or ram.arena.ceiling is not None:
            return
        room = min(self.memory_tiers.budget - ram.idle_bytes, ram.arena.available_bytes // 8)
        with contextlib.suppress(OutOfMemory):
            while len(ram.spares) < min(SPARE_STATES, room // nbytes):
                ram.spares.append(ram.arena.allocate("spare", nbytes))

    def tend(self) -> None:
        """Erases what is dropped or long unused, and keeps the budgets. Call it between steps."""
        self.heed_notices()
        unused_since = time.time() - UNUSED_SECONDS
        for checkpoint in self.tree:
            if checkpoint.used_at < unused_since:
                self._erase(checkpoint)
        if self.disk_tier:
            self.disk_tier.watch()
        self.memory_tiers.release_written()
        if self._fitted != self.changes:
            self._fitted = self.changes
            self.memory_tiers.fit()

    def drop(self, session: str | None) -> None:
        """Erases a session's checkpoints, or with None all. What other conversations share stays
        with those. The files in other folders, and in one that another engine has, are the
        gateway's to erase."""
        was_writing = self.disk_tier and self.disk_tier.writing
        self.heed_notices()
        self._forget(session)
        if self.disk_tier:
            given_up = was_writing and not self.disk_tier.writing  # nobody else knows its blobs
            if given_up or not self._leases:
                self.disk_tier.settle()

    def heed_notices(self) -> None:
        """Drops the sessions that other processes have dropped."""
        if self._notices:
            for session in self._notices.fresh():
                self._forget(session)

    def _begin(self, lease: Lease, tokens: Tokens) -> int:
        """Gives the lease its sequence, and returns how many of the tokens that holds."""
        scope = lease.owner.scope
        match = self.tree.match(scope, tokens, partly=not lease.has_state)
        length = match[1] if match else 0
        layouts = self.disk_tier.other_layouts if self.disk_tier and self.disk_tier.budget else ()
        for layout in layouts:
            if longer := layout.match(scope, tokens, length):
                checkpoint, length = longer
                self._create(lease, length)
                layout.restore(lease.sequence, checkpoint, length)
                return length
        if match:
            self._restore(lease, *match)
        else:
            self._create(lease, 0)
        return length

    def _create(self, lease: Lease, tokens: int) -> None:
        self._protect()
        nbytes = self._sequences.bytes_for(pages_for(tokens))
        self.memory_tiers.reclaim(self._device, nbytes, lease.owner.disposable)
        lease.sequence = self._sequences.create()
        self._sequences.grow(lease.sequence, tokens)

    def _place_snapshot(self, blob: Blob, spare: int) -> int:
        """Gives it a place that kernels can write, and returns their address for it. That is in
        RAM, or in VRAM if the driver pins no more."""
        device = self._device
        block = self._ram.take(blob)
        if address := device.arena.memory.reach(block):
            self._ram.adopt(blob, block)
            return address
        self._ram.give_back(blob, block)
        if device.arena.available_bytes < blob.nbytes + spare:
            raise OutOfMemory("no room for a snapshot")
        return device.adopt(blob, device.take(blob)).address

    def _forget(self, session: str | None) -> None:
        for lease in self._leases:
            if session in (None, lease.owner.session):
                lease.dropped = True
        for checkpoint in self.tree:
            if session is None or checkpoint.sessions == {session}:
                self._erase(checkpoint)
            elif session in checkpoint.sessions:
                checkpoint.sessions.remove(session)
                checkpoint.parents.pop(session, None)
                if self.disk_tier:
                    self.disk_tier.rewrite(checkpoint)
        if self.disk_tier:
            self.disk_tier.measure_neighbours()
            for layout in self.disk_tier.other_layouts:
                layout.forget(session)
        self.changes += 1

    def _erase(self, checkpoint: Checkpoint) -> None:
        if self.disk_tier:
            self.disk_tier.erase(checkpoint)
        self.memory_tiers.let_go(checkpoint)

    def _stop_waiting(self, request: int | None) -> list[Checkpoint]:
        awaited = [checkpoint for checkpoint in self.tree if request in checkpoint.waiting]
        for checkpoint in awaited:
            checkpoint.waiting -= {request}
        return awaited

    def _end(self, lease: Lease, keep: bool, transient: bool = False) -> Checkpoint | None:
        sequence = lease.sequence
        state = None
        checkpoint = None
        self._return_snapshots(lease)
        if keep and sequence.tokens and not lease.dropped:
            if sequence.state and lease.has_state:
                state = self._device.adopt(Blob(self._state_bytes, False), sequence.state)
                sequence.state = None
            checkpoint = self._add(lease, len(sequence.tokens), state, preamble=False, last=True)
            checkpoint.transient &= transient
        del sequence.pages[: len(lease.shared)]
        self._sequences.destroy(sequence)
        _unpin(lease.shared)
        discard_unused([state] if state else [])
        return checkpoint

    def _restore(self, lease: Lease, checkpoint: Checkpoint, length: int) -> None:
        device = self._device
        full = length // PAGE_TOKENS
        shared = checkpoint.pages[:full]
        copied = checkpoint.pages[full : pages_for(length)]  # the sequence will write to these
        copied += [checkpoint.state] if checkpoint.state else []
        if 2 * length >= checkpoint.length:  # a shared first word says nothing of the rest
            self._touch(checkpoint)
        self._protect(checkpoint)
        for blob in shared + copied:
            blob.readers += 1
        try:
            absent = [page for page in shared if page.tier is not device]
            nbytes = self._sequences.bytes_for(len(absent) + 1)
            self.memory_tiers.reclaim(device, nbytes, lease.owner.disposable)
            sequence = lease.sequence = self._sequences.create()
            self.memory_tiers.move([page for page in absent if page.tier], device)
            self._sequences.grow(sequence, length % PAGE_TOKENS)
            own = list(sequence.pages)
            own += [sequence.state.address] if sequence.state and checkpoint.state else []
            targets = dict(zip(copied, own, strict=True))
            device.arena.memory.copy(
                (address, blob.address, blob.nbytes)
                for blob, address in targets.items()
                if blob.tier
            )
            unread = {blob: address for blob, address in targets.items() if not blob.tier}
            self._read([page for page in absent if not page.tier], unread)
            lease.shared = shared
            shared = []
            sequence.pages[:0] = [page.address for page in lease.shared]
        finally:
            _unpin(shared + copied)

    def _read(self, pages: list[Blob], targets: dict[Blob, int]) -> None:
        """Reads blobs from the disk. The pages become blobs on the device, but only once every byte
        has been checked."""
        if not pages and not targets:
            return
        assert self.disk_tier
        places: dict[Blob, Block] = {}
        try:
            for page in pages:
                places[page] = self._device.take(page)
            self.disk_tier.read({page: block.address for page, block in places.items()} | targets)
        except (OutOfMemory, Unusable):
            self._device.pages.give_back([block.address for block in places.values()])
            raise
        for page, block in places.items():
            self._device.adopt(page, block)

    def _add(
        self, lease: Lease, length: int, state: Blob | None, preamble: bool, last: bool
    ) -> Checkpoint:
        """Finds or makes the checkpoint of the sequence's first `length` tokens. `last` says that
        the sequence will write no more. A new checkpoint is transient."""
        sequence = lease.sequence
        owner = lease.owner
        device = self._device
        tokens = np.array(sequence.tokens[:length], np.int32)
        match = self.tree.match(owner.scope, tokens, partly=False)
        if match and match[1] == length:
            self._share(match[0], owner)
            return match[0]
        frozen = pages_for(length) if last else length // PAGE_TOKENS
        for address in sequence.pages[len(lease.shared) : frozen]:
            page = Blob(self._page_bytes, is_page=True, readers=1)
            lease.shared.append(device.adopt(page, Block(address, page.nbytes)))
        pages = lease.shared[:frozen]
        if frozen < pages_for(length):
            tail = Blob(self._page_bytes, is_page=True)
            pages.append(device.adopt(tail, device.take(tail)))
            device.arena.memory.copy([(tail.address, sequence.pages[frozen], tail.nbytes)])
        checkpoint = Checkpoint(
            owner.scope,
            length,
            pages,
            state,
            set(),
            used_at=time.time(),
            preamble=preamble,
            side=owner.side,
            disposable=owner.disposable,
            ending=last,
            fresh_tokens=length - lease.cached_tokens if last else 0,
            transient=True,
        )
        _add_session(checkpoint, owner)
        self.tree.insert(checkpoint, tokens)
        self.memory_tiers.hold(checkpoint)
        return checkpoint

    def _share(self, checkpoint: Checkpoint, owner: Owner) -> None:
        """Adds a session to a checkpoint. Its manifest learns of that when the engine stops."""
        self._touch(checkpoint)
        checkpoint.side &= owner.side
        if owner.session not in checkpoint.sessions and len(checkpoint.sessions) < MOST_SESSIONS:
            _add_session(checkpoint, owner)

    def _touch(self, checkpoint: Checkpoint) -> None:
        checkpoint.used_at = time.time()
        self.memory_tiers.keep(checkpoint)
        self.changes += 1
        if self.disk_tier:
            self.disk_tier.touch(checkpoint)

    def _protect(self, *others: Checkpoint) -> None:
        """Protects these checkpoints from eviction, and the newest of each running subagent's or
        side request's parent, which is about to go on."""
        protected = set(others)
        for scope, parent in {(lease.owner.scope, lease.owner.parent) for lease in self._leases}:
            own = [c for c in self.tree if c.scope == scope and parent in c.sessions and not c.side]
            if parent and own:
                newest = max(own, key=lambda c: (not c.children, c.used_at))
                newest.used_at = time.time()
                protected.add(newest)
        self.memory_tiers.protected = protected

    def _settle(self) -> None:
        self._protect()
        self.memory_tiers.fit()
        self.changes += 1

    def _return_snapshots(self, lease: Lease) -> None:
        if lease.snapshots:
            self._device.arena.memory.copy([])  # waits for the kernels that write them
            _unpin(list(lease.snapshots.values()))
            lease.snapshots = {}


@dataclass(frozen=True)
class GentleReclaimer:
    """The cache as a disposable request sees it: it gives up no other request's checkpoint."""

    cache: PromptCache

    def reclaim(self, device: Arena, nbytes: int) -> None:
        self.cache.reclaim(device, nbytes, gently=True)


def _add_session(checkpoint: Checkpoint, owner: Owner) -> None:
    checkpoint.sessions.add(owner.session)
    checkpoint.has_new_sessions = True
    if owner.parent not in ("", owner.session):
        checkpoint.parents[owner.session] = owner.parent


def _unpin(blobs: list[Blob]) -> None:
    for blob in blobs:
        blob.readers -= 1
    discard_unused(blobs)
