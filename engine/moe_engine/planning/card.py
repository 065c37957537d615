"""What a card can compute."""

from dataclasses import dataclass

from moe_engine.backends.cuda.card_traits import EMULATED_TENSOR_FLOPS
from moe_engine.planning.calibration import F16_PRODUCTS, INT8_PRODUCTS, TENSOR_SHARE

# The products of one multiprocessor's tensor cores in a clock: in int8, and in f16 with f32 sums.
GEFORCE_PRODUCTS = 1024, 256
DATA_CENTRE_PRODUCTS = 2048, 1024  # at least
DATA_CENTRE_CAPABILITIES = (80, 90, 100)


@dataclass(frozen=True)
class CardSpeed:
    """The defaults are those of a laptop's RTX 4050."""

    multiprocessors: int = 20
    clock_hz: float = 2e9
    capability: int = 89
    has_tensor_cores: bool = True
    origin: str = "assumed"  # of the number of multiprocessors

    @property
    def clocks(self) -> float:
        """In a second, of all multiprocessors together."""
        return self.multiprocessors * self.clock_hz

    def prompt_rates(self) -> tuple[float, float]:
        """The products a second that prompts get, in int8 and in f16."""
        in_data_centre = self.capability in DATA_CENTRE_CAPABILITIES
        int8, f16 = DATA_CENTRE_PRODUCTS if in_data_centre else GEFORCE_PRODUCTS
        most = float("inf") if self.has_tensor_cores else EMULATED_TENSOR_FLOPS / 2
        return (
            min(self.clocks * min(INT8_PRODUCTS, TENSOR_SHARE * int8), most),
            min(self.clocks * min(F16_PRODUCTS, TENSOR_SHARE * f16), most),
        )
