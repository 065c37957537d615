"""The control socket: HTTP on a Unix socket that only its owner can reach."""
