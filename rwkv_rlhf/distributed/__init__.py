"""Multi-process training: collective operations, weight sharding and Lightning strategies."""
