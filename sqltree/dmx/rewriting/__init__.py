"""Translation of queries that refer to mining models into ordinary SQL."""
