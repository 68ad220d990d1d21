"""Collectives, sharding and strategies."""
