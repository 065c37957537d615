"""`moe-top`: a live view of a running gateway."""
