"""From a conversation to the tokens of its prompt."""
