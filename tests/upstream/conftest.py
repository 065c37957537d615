from tests.gateway.conftest import text_model  # noqa: F401
from tests.tuning.conftest import ctl, home, hub  # noqa: F401
