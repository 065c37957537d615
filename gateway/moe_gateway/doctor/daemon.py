"""The running gateway, since what is enforced is a fact about its processes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moe_gateway.control.client import Control


@dataclass(frozen=True)
class Daemon:
    pid: int
    status: dict[str, Any]
    described: dict[str, Any]  # all that /settings says

    @classmethod
    def find(cls, port: int | None) -> "Daemon | None":
        """Raises UserError if it does not answer, or several run."""
        control = Control(port)
        if port is None and not control.sockets():
            return None
        described = control.ask("GET", "/settings")
        return cls(described["pid"], control.ask("GET", "/status"), described)

    @property
    def process(self) -> Path:
        return Path(f"/proc/{self.pid}")

    @property
    def on_gpu(self) -> bool:
        return self.status["device"] not in (None, "cpu")
