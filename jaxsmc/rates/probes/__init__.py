"""Short simulations that test, before a rate is estimated, what its chains cannot show."""
