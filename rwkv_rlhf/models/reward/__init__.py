"""`RewardModel`: a language model with a head that scores responses."""
