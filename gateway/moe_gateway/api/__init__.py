"""The HTTP routes: each API translates to a `Conversation` and renders the event stream."""
