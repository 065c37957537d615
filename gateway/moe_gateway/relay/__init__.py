"""The worker for `engine.url`: it speaks the engine's protocol, and another server computes."""

import sys

RELAY_COMMAND = (sys.executable, "-P", "-m", "moe_gateway.relay")
