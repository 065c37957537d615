"""The time of a decode step, with drafts and without."""

import math
from collections.abc import Mapping

from moe_engine.planning import calibration as fit
from moe_engine.planning import work
from moe_engine.planning.hardware import Hardware
from moe_engine.planning.placement import Placement
from moe_engine.runner.draft_vocabulary import scored_tokens


class DecodeTime:
    """`hits` has the shares of the chosen experts that each tier holds."""

    def __init__(self, placement: Placement, hardware: Hardware, hits: Mapping[str, float]) -> None:
        self._placement = placement
        self._model = placement.model.headless
        self._rates = hardware.rates
        self._clocks = hardware.card_speed.clocks
        self._hits = hits
        layers = self._model.experts.layers
        self._expert_bytes = sum(layer.nbytes for layer in layers) / len(layers)
        self._expert_products = work.expert_products(layers) / len(layers)

    def step(self, rows: int = 1) -> dict[str, float]:
        """Seconds for this many rows of one sequence, by what they go to."""
        model = self._model
        layers = len(model.experts.layers)
        choices = rows * model.experts.used
        from_disk = layers * choices * self._hits["disk"] * self._expert_bytes
        if "prefetch" in self._placement.ram:
            from_disk *= 1 - fit.PREFETCH_GAIN
        disk = from_disk / fit.LONE_READ_SHARE + rows * work.ngram_read_bytes(model)
        seconds = {"disk": disk / self._rates["disk"]}
        if not self._placement.vram:
            return {"cpu": self._step_on_cpu(rows)} | seconds
        on_gpu, waiting = self._experts_of_a_layer(rows)
        return {
            "gpu": self._trunk_on_gpu(rows) + layers * on_gpu,
            "ram": layers * waiting,
            **seconds,
            "bus": self._placement.plan.spill.nbytes / self._rates["bus"],
        }

    def token_with_drafts(self, chance: float, most: int, from_head: bool) -> float:
        """Seconds a token, with the best number of drafts that are each right by this chance."""
        guess = self._guess() if from_head else 0

        def token_seconds(drafts: int) -> float:
            tokens = sum(chance**right for right in range(drafts + 1))
            return (sum(self.step(1 + drafts).values()) + drafts * guess) / tokens

        return min(map(token_seconds, range(most + 1)))

    def _guess(self) -> float:
        """One run of the MTP head, which is a layer and a part of the output matrix."""
        model = self._model
        nbytes = model.output.nbytes
        if self._placement.vram:
            output = self._on_gpu(nbytes, work.output_products(model) / fit.TRUNK_PRODUCTS)
            host = fit.STEP_SECONDS
        else:
            output = self._on_cpu(nbytes)
            host = 0
        layer = (sum(self.step().values()) - output - host) / len(model.layers)
        return host + layer + output * scored_tokens([], model.vocab) / model.vocab

    def _on_gpu(self, nbytes: float, clocks: float) -> float:
        """A kernel waits for memory or for instructions, whichever is slower."""
        return max(nbytes / (fit.VRAM_SHARE * self._rates["vram"]), clocks / self._clocks)

    def _on_cpu(self, nbytes: float) -> float:
        return nbytes / (fit.CPU_SHARE * self._rates["ram"])

    def _kv_bytes(self) -> float:
        tokens = self._placement.tokens
        seen = max((spec.most_seen for spec in self._model.attention_specs), default=tokens)
        return min(tokens, seen) * self._placement.kv_bytes_per_token

    def _distinct_experts(self, rows: int) -> float:
        experts = self._model.experts
        return float(min(experts.used * rows**fit.SHARED_EXPERTS_POWER, experts.per_layer))

    def _step_on_cpu(self, rows: int) -> float:
        model = self._model
        layers = len(model.experts.layers)
        nbytes = model.weights.nbytes + layers * self._distinct_experts(rows) * self._expert_bytes
        nbytes += model.state_bytes + rows * (model.recurrent_bytes + self._kv_bytes())
        products = work.trunk_products(model) + layers * model.experts.used * self._expert_products
        further = (rows - 1) * products / (fit.CPU_PRODUCTS_PER_BYTE * self._rates["ram"])
        return self._on_cpu(nbytes) + further

    def _trunk_on_gpu(self, rows: int) -> float:
        model = self._model
        effort = 1 + fit.FURTHER_ROW_COST * (rows - 1)
        products = effort * work.trunk_products(model)
        attention = effort * work.attention_products(model, self._placement.tokens)
        attention_rate = fit.LATENT_PRODUCTS if model.latent_specs else fit.ATTENTION_PRODUCTS
        state = model.recurrent_bytes  # which is read once, and written for each row
        return (
            fit.STEP_SECONDS
            + len(model.layers) * fit.LAYER_SECONDS
            + self._on_gpu(model.weights.nbytes, products / fit.TRUNK_PRODUCTS)
            + self._on_gpu(self._kv_bytes(), attention / attention_rate)
            + self._on_gpu((1 + rows) * state, (1 + rows) / 2 * state / fit.STATE_BYTES)
        )

    def _experts_of_a_layer(self, rows: int) -> tuple[float, float]:
        """The GPU's time for the experts in VRAM, and what the others add to it. Meanwhile the CPU
        computes some of those, and the rest are uploaded."""
        experts = self._model.experts
        hits = self._hits
        choices = rows * experts.used
        on_gpu = self._on_gpu(self._expert_bytes, self._expert_products / fit.EXPERT_PRODUCTS)
        on_cpu = self._on_cpu(self._expert_bytes)
        upload = self._expert_bytes / self._rates["bus"]
        in_vram = max(self._distinct_experts(rows) - choices * (1 - hits["vram"]), 0) * on_gpu
        # A dense model uploads no misses. When RAM is short, promotions take their slots.
        uploads = not experts.dense and not self._placement.disk["experts"]

        def with_misses(count: int) -> float:
            return min(
                max(in_vram + sent * on_gpu, sent * upload, (count - sent) * on_cpu)
                for sent in range(count * uploads + 1)
            )

        seconds = sum(
            math.comb(choices, count)
            * hits["ram"] ** count
            * (1 - hits["ram"]) ** (choices - count)
            * with_misses(count)
            for count in range(choices + 1)
        )
        return in_vram, max(seconds - in_vram, 0) + choices * hits["disk"] * on_cpu
