"""Three textbook examples, with figures that can be checked by hand. Logarithms are base 2.

Run it with `python examples/textbook.py`.
"""

import pandas as pd

import sqltree

db = sqltree.connect()

print("1. ID3 on Quinlan's weather table\n")
weather = pd.DataFrame(
    [
        ("sunny", "hot", "high", "weak", "no"),
        ("sunny", "hot", "high", "strong", "no"),
        ("overcast", "hot", "high", "weak", "yes"),
        ("rain", "mild", "high", "weak", "yes"),
        ("rain", "cool", "normal", "weak", "yes"),
        ("rain", "cool", "normal", "strong", "no"),
        ("overcast", "cool", "normal", "strong", "yes"),
        ("sunny", "mild", "high", "weak", "no"),
        ("sunny", "cool", "normal", "weak", "yes"),
        ("rain", "mild", "normal", "weak", "yes"),
        ("sunny", "mild", "normal", "strong", "yes"),
        ("overcast", "mild", "high", "strong", "yes"),
        ("overcast", "hot", "normal", "weak", "yes"),
        ("rain", "mild", "high", "strong", "no"),
    ],
    columns=["outlook", "temperature", "humidity", "wind", "play"],
)
# The 9 yes and 5 no have the entropy -(9/14) log(9/14) - (5/14) log(5/14) = 0.9403. The outlooks hold (2, 3), (4, 0)
# and (3, 2), which leaves (5/14) 0.9710 + 0 + (5/14) 0.9710 = 0.6935. The gain is the difference, 0.2467.
id3 = db.train(weather, "play", algorithm="id3")
print(id3, id3.describe_node(0), sep="\n\n")

print("\n2. C4.5: the gain at each threshold of a2\n")
cases = pd.DataFrame(
    {
        "a1": list("AAAAABBBBCCCCC"),
        "a2": [70, 90, 85, 95, 70, 90, 78, 65, 75, 80, 70, 80, 80, 96],
        "a3": [flag == "t" for flag in "ttffftftfttfff"],
        "class": list("12221111122111"),
    }
)
# a2 <= 80 holds (7, 2) and the rest (2, 3), so its gain is 0.9403 - (9/14) 0.7642 - (5/14) 0.9710 = 0.1022.
# The preset id3 gives this plain gain, and a guide forces the threshold.
threshold_gains = {}
for threshold in sorted(set(cases.a2))[:-1]:
    stump = db.train(cases, "class", algorithm="id3", max_depth=1, guide={"column": "a2", "at": threshold})
    threshold_gains[threshold] = stump.root.split.improvement / len(cases)
    print(f"a2 <= {threshold}  {threshold_gains[threshold]:.4f}")

# C4.5 subtracts log(6) / 14 = 0.1846 for choosing among the 6 thresholds that leave two rows on each side. That
# rules a2 out at the root. For a1, the gain 0.2467 over the split information 1.5774 is the gain ratio, 0.1564.
c45 = db.train(cases, "class", algorithm="c45")
print("", c45, c45.describe_node(0), sep="\n\n")

print("\n3. C4.5 with an unknown value: a1 of the row (B, 90, true)\n")
# The 13 known rows have the entropy 0.9612, and 0.7469 after the split. The gain is 13/14 of the difference, 0.1990.
# The unknown is a fourth group in the split information, 1.8092. Its row goes to A, B and C as 5/13, 3/13 and 5/13.
with_unknown = db.train(
    cases.assign(a1=cases.a1.where(cases.index != 5)), "class", algorithm="c45", prune="none"
)
print(with_unknown, with_unknown.describe_node(0), sep="\n\n")

print("\n4. Two investments, when sales are good with probability 0.7\n")
# A1 costs 450 and earns 300 or -60 a year for five years. A2 costs 240 and earns 120 or 30.
profit = {
    "good": {"A1": 5 * 300 - 450, "A2": 5 * 120 - 240},
    "poor": {"A1": 5 * -60 - 450, "A2": 5 * 30 - 240},
}
# The expected values are 0.7 * 1050 - 0.3 * 750 = 510 and 0.7 * 360 - 0.3 * 90 = 225.
history = pd.DataFrame({"market": "home", "sales": ["good"] * 7 + ["poor"] * 3})
forecast = db.train(history, "sales", algorithm="id3", label="good")
decision = db.predict(forecast, history[["market"]].head(1), profit=profit, expected_profit=True).df()
print(decision.to_string(index=False))
