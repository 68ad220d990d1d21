"""GRPO and its variants: RLOO, DAPO, Dr. GRPO, GSPO, CISPO and REINFORCE++."""
