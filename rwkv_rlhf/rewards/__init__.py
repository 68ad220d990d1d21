"""Sources of reward. They are given text, so their tokenizers need not be the policy's."""
