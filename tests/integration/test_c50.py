"""The additions of algorithm="c50" to C4.5: value groups, global pruning, winnowing and boosting."""

import math
from itertools import combinations

import numpy as np
import pandas as pd
import pytest

import sqltree


def make_noisy_frame(row_count, seed=0, flip_rate=0.15):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(row_count, 3)).round(1), columns=list("abc"))
    frame["k"] = rng.choice(list("pqrstuvw"), row_count)
    frame["y"] = (frame.a + frame.b + frame.k.isin(list("pqr")) > 0.4) ^ (rng.random(row_count) < flip_rate)
    return frame


def count_training_errors(tree):
    return sum(leaf.row_count - max(leaf.class_counts) for leaf in tree.leaves)


def find_groups_naively(counts):
    """Merge the pair that loses the least gain. Return the groups with the best penalized gain ratio, and that ratio."""

    def compute_entropy_bits(counts):
        return -sum(count * math.log2(count / sum(counts)) for count in counts if count)

    def count_partitions(value_count, group_count):
        return (
            int(value_count == group_count)
            if not value_count or not group_count
            else group_count * count_partitions(value_count - 1, group_count)
            + count_partitions(value_count - 1, group_count - 1)
        )

    penalty = math.log2(sum(count_partitions(len(counts), size) for size in range(2, len(counts) + 1)))

    def compute_gain(groups):
        return compute_entropy_bits(counts.sum()) - sum(
            compute_entropy_bits(counts.loc[group].sum()) for group in groups
        )

    def compute_gain_ratio(groups):
        sizes = [counts.loc[group].to_numpy().sum() for group in groups]
        return (compute_gain(groups) - penalty) / compute_entropy_bits(sizes)

    steps = [[[value] for value in counts.index]]
    while len(last := steps[-1]) > 2:
        merged = (
            [first + second, *(group for group in last if group not in (first, second))]
            for first, second in combinations(last, 2)
        )
        steps.append(max(merged, key=compute_gain))
    best = max(steps, key=compute_gain_ratio)
    return {frozenset(group) for group in best}, compute_gain_ratio(best)


@pytest.mark.parametrize("seed", range(4))
def test_value_groups_match_naive_merging(db, seed):
    rng = np.random.default_rng(seed)
    class_distributions = rng.dirichlet([0.5] * 4, 3)
    counts = pd.DataFrame(
        [rng.multinomial(rng.integers(30, 200), class_distributions[index % 3]) for index in range(4 + seed)]
    )
    frame = counts.stack().rename_axis(["x", "y"]).reset_index(name="n")
    options = {"weight": "n", "categorical": ["x", "y"], "max_depth": 1, "prune": "none", "collapse": False}
    root = db.train(frame, "y", algorithm="c50", **options).tree.root
    groups, gain_ratio = find_groups_naively(counts)
    assert {frozenset(branch.values) for branch in root.split.branches} == groups
    assert root.candidates[0].scores["gain_ratio"] == pytest.approx(gain_ratio)


def test_high_cardinality_feature_is_grouped_and_unique_key_is_unused(db):
    ids = np.arange(3000)
    frame = pd.DataFrame({"key": ids.astype(str), "x": (ids % 100).astype(str), "y": ids % 100 % 3 == 0})
    model = db.train(frame, "y", algorithm="c50")
    assert [feature.name for feature in model.used_features] == ["x"]
    assert model.n_leaves <= 3  # one of the initial groups may mix both classes
    assert count_training_errors(model.tree) == 0


def test_raising_conserves_rows_of_category_absent_from_value_groups(db):
    frame, options = make_noisy_frame(400, 3, flip_rate=0.05), {"algorithm": "c50", "global_pruning": False}
    tree = db.train(frame, "y", **options).tree
    assert tree != db.train(frame, "y", raising=False, **options).tree
    assert np.sum([leaf.class_counts for leaf in tree.leaves], axis=0) == pytest.approx(
        tree.root.class_counts
    )


def test_global_pruning_stays_within_one_standard_error(db):
    frame = make_noisy_frame(1000)
    local_tree, global_tree = (
        db.train(frame, "y", algorithm="c50", global_pruning=is_enabled).tree for is_enabled in (False, True)
    )
    local_errors = count_training_errors(local_tree)
    assert len(global_tree.leaves) < len(local_tree.leaves)
    assert (
        local_errors
        < count_training_errors(global_tree)
        <= local_errors + math.sqrt(local_errors * (1 - local_errors / 1000))
    )
    assert {node.complexity for node in global_tree.nodes} == {None}


def test_by_groups_are_pruned_as_separate_models(db):
    frame = make_noisy_frame(600).drop(columns="k").assign(g=["one", "two"] * 300)
    tree = db.train(frame, "y", algorithm="c50", by="g").tree
    separate = [
        db.train(group.drop(columns="g"), "y", algorithm="c50").tree for _, group in frame.groupby("g")
    ]
    assert [leaf.class_counts for leaf in tree.leaves] == [
        leaf.class_counts for group_tree in separate for leaf in group_tree.leaves
    ]


def test_winnowing_drops_noise_features_and_lists_them_in_notes(db):
    frame = make_noisy_frame(1200, flip_rate=0.05)
    frame[[f"noise{index}" for index in range(8)]] = np.random.default_rng(9).integers(0, 3, (1200, 8))
    model = db.train(frame, "y", algorithm="c50", winnow=True)
    dropped = [name for name in frame if repr(name) in model.notes[0]]
    assert len(dropped) >= 5
    assert not {"a", "b", "k"} & set(dropped)
    assert model.tree == db.train(frame, "y", algorithm="c50", exclude=dropped).tree


def test_each_boosting_iteration_matches_tree_on_published_weights(db):
    frame = make_noisy_frame(200).assign(n=np.arange(200) % 3 + 1.0)
    model = db.train(frame, "y", algorithm="c50", weight="n", weight_type="frequency", n_trees=3, max_depth=3)
    frame["w"] = frame.n
    for tree, vote_weight in zip(model.trees, model.body.weights, strict=True):
        separate = db.train(
            frame, "y", algorithm="c50", weight="w", weight_type="frequency", exclude="n", max_depth=3
        )
        assert np.array([node.class_counts for node in tree.nodes]) == pytest.approx(
            np.array([node.class_counts for node in separate.tree.nodes])
        )
        is_wrong = db.predict(separate, frame).df().prediction != frame.y
        wrong_weight, correct_weight = frame.w[is_wrong].sum(), frame.w[~is_wrong].sum()
        assert vote_weight == pytest.approx(math.log(correct_weight / (wrong_weight + 0.5)), rel=1e-5)
        shifted_weight = (correct_weight - wrong_weight) / 4
        frame["w"] = np.where(
            is_wrong,
            frame.w + shifted_weight * frame.n / frame.n[is_wrong].sum(),
            frame.w * (1 - shifted_weight / correct_weight),
        )


def test_boosting_beats_single_tree_and_ignores_row_order(db):
    frame, holdout = make_noisy_frame(200, flip_rate=0), make_noisy_frame(3000, 1, flip_rate=0)
    frame.loc[::20, "a"] = None
    single, boosted, shuffled = (
        db.train(rows, "y", algorithm="c50", n_trees=trials, max_depth=3, raising=False)
        for rows, trials in ((frame, 1), (frame, 4), (frame.sample(frac=1, random_state=0), 4))
    )
    assert boosted == shuffled == sqltree.Model.from_json(boosted.to_json())
    assert db.evaluate(boosted, holdout).accuracy > db.evaluate(single, holdout).accuracy + 0.01


def test_boosting_stops_at_zero_training_error(db):
    model = db.train(pd.DataFrame({"x": range(40), "y": np.arange(40) > 25}), "y", algorithm="c50", n_trees=5)
    assert len(model.trees) == 1
    assert "1 of 5 trials" in model.notes[-1]


@pytest.mark.parametrize("options", [{}, {"rules": True}, {"n_trees": 3}], ids=["tree", "rules", "trials"])
def test_loss_matrix_lowers_holdout_loss(db, options):
    frame, holdout = make_noisy_frame(500), make_noisy_frame(2000, 1)

    def compute_holdout_loss(**costs):
        scored = db.predict(
            db.train(frame, "y", algorithm="c50", max_depth=2, **options, **costs), holdout
        ).df()
        return (8 * (scored.y & ~scored.prediction) + (~scored.y & scored.prediction)).mean()

    assert compute_holdout_loss(loss={True: {False: 8}}) < 0.8 * compute_holdout_loss()
