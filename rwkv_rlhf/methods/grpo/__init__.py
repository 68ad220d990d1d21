"""GRPO and its kin: RLOO, DAPO, Dr. GRPO, GSPO, CISPO and REINFORCE++."""
