"""The ops in plain torch, for tests and `moe-ctl check`."""
