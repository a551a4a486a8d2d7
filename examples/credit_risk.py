"""Credit risk with costs: whom should a bank refuse, if a bad loan costs five times a lost good one?

german_credit.csv holds 1,000 real loans, and the costs are those published with it: Hans Hofmann (1994), Statlog
(German Credit Data), UCI Machine Learning Repository, https://doi.org/10.24432/C5NC77, CC BY 4.0. Here its names and
labels are shortened, and seven columns are left out, among them sex, age and nationality. It is a benchmark, and no
guide to lending today.
"""

from pathlib import Path

import sqltree

LOSS = {"bad": {"good": 5, "bad": 0}, "good": {"good": 0, "bad": 1}}  # {actual: {predicted: loss}}

db = sqltree.connect()
past, new = db.split(Path(__file__).with_name("german_credit.csv"), test=0.3, stratify="risk")

# A tree that seeks accuracy lends to most people. One that is told the costs refuses wherever the risk passes 1 in 6.
plain = db.train(past, target="risk")
costed = db.train(past, target="risk", loss=LOSS)
print(costed, end="\n\n")

# On loans that neither has seen, the costed tree is right less often, and loses less.
compared = db.compare({"plain": plain, "costed": costed}, new, loss=LOSS)
print(compared[["model", "accuracy", "recall", "auc", "mean_loss"]].round(3).to_string(index=False))
print("Lending to everyone would lose 1.5 an applicant, and refusing everyone 0.7.", end="\n\n")

print(db.evaluate(costed, new).confusion, end="\n\n")

# The policy is one expression, which the bank's own database runs without sqltree.
print(costed.to_sql(dialect="postgres", pretty=True))
