"""Trains a new version of the model `risk`, activates it only if it is better, and lists the versions."""

import sqltree


def model(dbt, session):
    db = sqltree.connect(session.cursor())  # on dbt's own database, where the rows stay
    training_query = dbt.ref("training_loans").sql_query()
    holdout_query = dbt.ref("holdout_loans").sql_query()

    challenger = db.train(training_query, "risk", algorithm="forest", label="bad")
    is_first = "risk" not in set(db.list()["name"])
    evaluation = db.evaluate(challenger, holdout_query)
    version = db.save(
        "risk", challenger, replace=True, activate=is_first, comment="dbt", evaluation=evaluation
    )

    comparison = db.compare({"champion": db.load("risk"), "challenger": challenger}, holdout_query)
    if comparison["auc_difference_lower"].iloc[1] > 0:
        db.activate("risk", version)
    return db.list(versions=True)
