"""Information rates: two filters over one simulated sequence, subtracted step by step."""
