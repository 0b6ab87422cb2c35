"""Laws of the channel input."""
