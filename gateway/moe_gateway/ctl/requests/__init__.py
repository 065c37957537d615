"""`moe-ctl requests`: the request log, and output as it is written."""
