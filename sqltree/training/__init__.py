"""Training inside the database: `pipeline.train_model` is the entry point.

`preprocessing` converts a source to a table of bit-packed bin indices, `algorithms` chooses the learner to run
on it, and `queries` computes in SQL the aggregates that the learner requests.
"""
