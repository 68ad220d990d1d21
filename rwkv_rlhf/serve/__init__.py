"""A reward model, a policy, or the labelling page, over HTTP."""
