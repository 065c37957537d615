"""Changes JSON a value at a time. Changes to its bytes would seldom get past the JSON parser."""

import copy
import json
import math
from collections import defaultdict

NUMBERS = [
    *(-1, 0, 1, 2, 3, 4, 31, 32, 64, 128, 256, 512, 1025, 65_536),
    *(2**31 - 1, 2**31, 2**32 - 1, 2**32, 2**63 - 1, 2**63, 2**64 - 1, 2**64, -(2**63), 10**400),
    *(0.0, 0.5, 1.0, -1.5, 1e-45, 5e-324, 3e38, 1e308, math.inf, math.nan),
]
TEXTS = ["", " ", "\n", "\0", '"', "\\", "é🙂", "\ud800", "²", "9" * 5000, "-1", "1e999", "{", "[]"]
OTHERS = [None, True, False, [], {}, [[]], [{}], [None], [""], {"": ""}]


class Mutator:
    def __init__(self, examples, words):
        self._words = words
        self._by_key = defaultdict(dict)  # each key's distinct values in the examples
        for example in examples:
            self._learn(example)
        self._keys = list(self._by_key)

    def __call__(self, data, rng):
        try:
            root = json.loads(data)
        except ValueError:
            root = {}
        for _ in range(rng.choice((1, 1, 1, 2, 3))):
            self._change_inside(root, rng)
        return json.dumps(root).encode()

    def _learn(self, value):
        if isinstance(value, dict):
            for key, member in value.items():
                self._by_key[key][json.dumps(member)] = member
                self._learn(member)
        elif isinstance(value, list):
            for member in value:
                self._learn(member)

    def _change_inside(self, container, rng):
        places = list(container) if isinstance(container, dict) else range(len(container))
        if not places or rng.random() < 0.15:
            return self._add_to(container, rng)
        weights = [4 if isinstance(container[place], dict | list) else 1 for place in places]
        [place] = rng.choices(places, weights)
        member = container[place]
        if isinstance(member, dict | list) and rng.random() < 0.85:
            self._change_inside(member, rng)
        elif rng.random() < 0.15:
            del container[place]
        else:
            container[place] = self._other(member, place, rng)

    def _add_to(self, container, rng):
        if isinstance(container, dict):
            key = rng.choice(rng.choice((self._keys, self._words)))
            container[key] = self._any(key, rng)
        else:
            is_copy = container and rng.random() < 0.7
            member = copy.deepcopy(rng.choice(container)) if is_copy else self._any(None, rng)
            container.insert(rng.randint(0, len(container)), member)

    def _other(self, value, key, rng):
        if rng.random() < 0.4:
            return self._any(key, rng)
        if rng.random() < 0.1:
            return [value] * rng.choice((1, 3, 8))
        if type(value) is int:
            return rng.choice((value - 1, value + 1, value * 2, value // 2, rng.choice(NUMBERS)))
        if type(value) is float:
            return rng.choice(NUMBERS)
        if type(value) is str:
            start = rng.randint(0, len(value))
            end = start + rng.choice((0, 1, 5, len(value)))
            return value[:start] + rng.choice(rng.choice((TEXTS, self._words))) + value[end:]
        return self._any(key, rng)

    def _any(self, key, rng):
        """Often a value that the examples have under this key."""
        known = self._by_key.get(key) if rng.random() < 0.7 else None
        elsewhere = list(self._by_key[rng.choice(self._keys)].values())
        kinds = (NUMBERS, TEXTS, OTHERS, self._words, elsewhere)
        return copy.deepcopy(rng.choice(list(known.values()) if known else rng.choice(kinds)))
