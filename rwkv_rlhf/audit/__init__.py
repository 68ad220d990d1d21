"""Finds wrong labels in preference data, with reward models that never saw the rows they judge."""
