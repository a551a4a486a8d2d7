"""Selection of one tree of a model for display."""

from dataclasses import replace

from sqltree.model.ensemble import Ensemble, Link
from sqltree.model.model_data import ModelData, select_tree
from sqltree.model.tree import Tree


def select_displayed_tree(model: ModelData, tree_index: int | None) -> ModelData:
    """Return `model` reduced to its tree at `tree_index`, for display only: the result is not valid for scoring.

    A boosted binary classifier's leaf values are log odds of the positive class given in training, else of the last
    class. An ensemble's effective sample size is scaled to the tree's own row sample.
    """
    single_tree_model = select_tree(model, tree_index)
    if not isinstance(model.body, Ensemble):
        return single_tree_model
    if model.body.link is Link.LOGISTIC and get_log_odds_class(model) == 0:
        negated_nodes = (replace(node, estimate=(0.0 - node.value,)) for node in single_tree_model.nodes)
        single_tree_model = replace(single_tree_model, body=Tree(tuple(negated_nodes)))
    if validation := model.validation:
        sample_fraction = min(single_tree_model.root.row_count / model.root.row_count, 1.0)
        sample_size = validation.effective_sample_size * sample_fraction
        single_tree_model = replace(
            single_tree_model, validation=replace(validation, effective_sample_size=sample_size)
        )
    return single_tree_model


def get_log_odds_class(model: ModelData) -> int:
    """Return the index of the class whose log odds a boosted binary classifier displays: the user's positive class,
    else 1.
    """
    return 1 if model.label is None else model.target.get_class_index(model.label)
