"""The gateway's decoder of images, with a double in place of the worker's supervisor."""

import asyncio
import time
from collections.abc import Callable
from unittest import mock

from moe_gateway.images.decoder import ImageDecoder
from moe_gateway.images.limits import TokenRange
from moe_gateway.images.pictures import ImageFile, Picture

TOKENS = TokenRange(64, 1024)  # the defaults


def decode(url: str, on_start: Callable[[], None]) -> float:
    """Runs the gateway's decoder, which calls `on_start` where it would tell the worker. Returns
    the moment at which it has the pixels."""
    supervisor = mock.Mock(set_aside=mock.AsyncMock(return_value=True), expect_image=on_start)
    decoder = ImageDecoder(TOKENS, sandbox=True, supervisor=supervisor)
    findings = asyncio.run(decoder.inspect([ImageFile(b"", url, url.index(",") + 1)]))
    assert isinstance(findings[b""], Picture), findings
    return time.perf_counter()
