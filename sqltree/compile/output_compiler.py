"""The expressions for a model's outputs, such as its prediction and probabilities."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from sqlglot import exp

from sqltree.compile.case_expression import (
    compile_case,
    compile_fractional_sum,
    compile_node_id,
    compile_node_mean,
    compile_node_value,
)
from sqltree.compile.ensemble import make_inline_score_compiler
from sqltree.compile.outputs import (
    OUTPUT_NAMES,
    cast_decision,
    get_decision_type,
    get_node_model,
    get_output_names,
)
from sqltree.compile.predicates import InputResolver
from sqltree.compile.scores import ScoreCompiler, compute_dot_product
from sqltree.errors import SqltreeError, make_not_found_error
from sqltree.model.ensemble import Ensemble, Link
from sqltree.model.model_data import ModelData
from sqltree.model.schema import DataType, Value, format_value
from sqltree.model.tree import Node, Tree
from sqltree.sql.builders import (
    make_array,
    make_column,
    make_constant_lookup,
    make_double_array,
)


@dataclass(frozen=True)
class OutputCompiler:
    """Compiles the outputs of `model`. Each `compile_*` method returns new sqlglot nodes.

    An output reads the precomputed leaf ids and scores where there are any, and otherwise has the model's CASE inline.
    """

    model: ModelData
    resolve_input: InputResolver
    leaf_columns: Mapping[int, str] = field(default_factory=dict, kw_only=True)  # of leaf ids, by tree index
    # Reads columns of raw scores.
    precomputed_scores: ScoreCompiler | None = field(default=None, kw_only=True)

    @property
    def has_leaf(self) -> bool:
        """Whether each row has one leaf, which is false for an ensemble."""
        return self.model.has_single_leaf

    @property
    def leaf_column(self) -> str | None:
        """The name of the intermediate column that holds each row's leaf id, or None if there is no such single
        column.
        """
        return self.leaf_columns.get(0) if self.has_leaf else None

    @property
    def output_names(self) -> tuple[str, ...]:
        return get_output_names(self.model)

    def compile_output(self, name: str, label: object = None) -> exp.Expr:
        """Return the SQL expression for the output `name`: "prediction", "probability" or "leaf".

        `label` is the class whose probability is returned. It defaults to the model's positive class or, if there is
        none, to each row's predicted class.
        """
        if name not in OUTPUT_NAMES:
            raise make_not_found_error("output", name, OUTPUT_NAMES)
        if name == "probability":
            return self.compile_probability(self.model.label if label is None else label)
        if label is not None:
            raise SqltreeError(f"label={label!r} has a meaning only with output='probability'.")
        return self.compile_leaf() if name == "leaf" else self.compile_prediction()

    def compile_prediction(self) -> exp.Expr:
        """Return the SQL expression for a row's prediction: a number, a class, or an action from the payoff matrix."""
        target, get_prediction = self.model.target, self.model.get_prediction
        if target.is_regression:
            return self._compile_value(
                lambda node: float(node.value), DataType.FLOAT, ScoreCompiler.compile_regression_value
            )
        data_type = get_decision_type(target)
        predicted_label = self._compile_value(
            get_prediction,
            data_type,
            lambda score_compiler: make_constant_lookup(
                target.decisions, data_type, score_compiler.compile_decision_position()
            ),
        )
        return cast_decision(predicted_label, target)

    def compile_probability(self, label: object = None) -> exp.Expr:
        """Return the SQL expression for the probability of the class `label`. Raise `SqltreeError` for regression.

        The default is each row's predicted class or, if the model predicts actions from a payoff matrix, its most
        probable class.
        """
        target = self.model.target
        self._check_has_probabilities()
        if label is not None:
            return self._compile_class_probability(target.get_class_index(label))
        uses_most_probable = target.payoff is None or not target.decisions_are_classes

        def get_probability(node: Node) -> float:
            if uses_most_probable:
                return float(max(node.estimate))
            return float(node.estimate[target.choose_decision(node.estimate)])

        return self._compile_value(
            get_probability, DataType.FLOAT, ScoreCompiler.compile_decision_probability
        )

    def compile_class_probabilities(self) -> list[exp.Expr]:
        """Return one probability expression per class, in the order of `target.classes`."""
        return [
            self._compile_class_probability(class_index)
            for class_index in range(len(self.model.target.classes))
        ]

    def compile_probability_list(self) -> exp.Expr:
        """Return one SQL array of the class probabilities, in the order of `target.classes`."""
        if self.has_leaf and not self.leaf_column:
            return self.compile_class_values(lambda node: node.estimate)
        return make_array(self.compile_class_probabilities())

    def compile_leaf(self) -> exp.Expr:
        """Return the expression for the id of the row's node. Raise `SqltreeError` for an ensemble."""
        if self.leaf_column:
            return make_column(self.leaf_column)
        return compile_node_id(get_node_model(self.model), self.resolve_input)

    def compile_tree_leaves(self) -> list[exp.Expr]:
        """Return one leaf id expression per tree. A single tree or a rule set gives a list of one."""
        if self.has_leaf:
            return [self.compile_leaf()]
        return [compile_node_id(tree, self.resolve_input) for tree in self.model.trees]

    def compile_expected_value(self, get_value: Callable[[Node], float]) -> exp.Expr:
        """Return a SQL expression for `get_value(node)` at the node where a row ends.

        A row whose missing value sends it down several branches gets the weighted mean over its nodes.
        """
        return compile_node_mean(get_node_model(self.model), get_value, self.resolve_input, self.leaf_column)

    def compile_class_values(self, get_values: Callable[[Node], Sequence[float]]) -> exp.Expr:
        """Return a SQL array of `get_values(node)`, one number per class, at the node where a row ends.

        A row whose missing value sends it down several branches gets the weighted mean over its nodes.
        """
        node_model = get_node_model(self.model)

        def compile_class_value(class_index: int) -> exp.Expr:
            return self.compile_expected_value(lambda node: get_values(node)[class_index])

        if node_model.has_fractional_routing:
            return make_array([compile_class_value(index) for index in range(len(self.model.target.classes))])
        return compile_case(
            node_model,
            lambda node: make_double_array([float(value) for value in get_values(node)]),
            self.resolve_input,
        )

    def compile_outputs(self, probabilities: bool = False) -> dict[str, exp.Expr]:
        """Return the SQL expression of each column that `predict` adds, by name.

        If `probabilities` is true, a column `probability_<class>` is included for every class.
        """
        outputs = {name: self.compile_output(name) for name in self.output_names}
        if probabilities:
            self._check_has_probabilities()
            probability_column_names = [
                f"probability_{format_value(label)}" for label in self.model.target.classes
            ]
            outputs.update(zip(probability_column_names, self.compile_class_probabilities(), strict=True))
        return outputs

    def _check_has_probabilities(self) -> None:
        target = self.model.target
        if target.is_regression:
            raise SqltreeError(f"The model predicts the number {target.name!r}, so it has no probabilities.")

    def _compile_class_probability(self, class_index: int) -> exp.Expr:
        return self._compile_value(
            lambda node: float(node.estimate[class_index]),
            DataType.FLOAT,
            lambda scores: scores.compile_probability(class_index),
        )

    def _compile_value(
        self,
        get_value: Callable[[Node], Value],
        data_type: DataType,
        compile_from_scores: Callable[[ScoreCompiler], exp.Expr],
    ) -> exp.Expr:
        """Return a SQL expression for `get_value(node)`, a constant of `data_type`, at the node where a row ends.

        A row whose scores are precomputed, or that ends at several nodes (in an ensemble, or through a missing value),
        instead gets the expression that `compile_from_scores` builds from its summed scores.
        """
        body, target, resolve_input = self.model.body, self.model.target, self.resolve_input
        if self.precomputed_scores:
            return compile_from_scores(self.precomputed_scores)
        if isinstance(body, Ensemble):
            return compile_from_scores(make_inline_score_compiler(body, target, resolve_input))

        def compile_fractional_value(tree: Tree) -> exp.Expr:
            def compile_weighted_sum(weights: Sequence[float]) -> exp.Expr:
                return compile_fractional_sum(
                    tree, lambda node: compute_dot_product(weights, node.estimate), resolve_input
                )

            return compile_from_scores(ScoreCompiler(target, Link.IDENTITY, compile_weighted_sum))

        return compile_node_value(
            body, get_value, data_type, compile_fractional_value, resolve_input, self.leaf_column
        )
