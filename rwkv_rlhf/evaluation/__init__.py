"""Evaluation reports for trained reward models and policies."""
