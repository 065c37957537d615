"""The one snapshot that `/status`, `/metrics`, `moe-ctl status` and `moe-top` all show."""
