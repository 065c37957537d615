"""`moe-ctl connect`: the configuration that points each client at the gateway."""
