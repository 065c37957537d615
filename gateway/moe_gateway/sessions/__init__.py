"""Who is talking, what we told them, and why their cache missed."""
