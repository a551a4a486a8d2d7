"""Execution of the mining commands, such as CREATE MINING MODEL, EVALUATE and EXPORT."""
