"""The page on which people compare replies."""
