"""A reward model, or a policy, over HTTP."""
