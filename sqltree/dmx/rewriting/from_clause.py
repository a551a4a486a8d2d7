"""Rewrites the models in a FROM clause: PREDICTION JOIN, `.CONTENT`, `.CASES` and a model without a source."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

from sqltree.catalog.schema import ModelVersion, VersionSelector
from sqltree.catalog.store import Catalog
from sqltree.dmx.parsing.ast import SourceClause
from sqltree.dmx.parsing.clauses import matches_version, parse_version
from sqltree.dmx.parsing.token_stream import TokenStream
from sqltree.dmx.parsing.tokenizer import (
    Token,
    get_keys,
    iter_tokens,
    replace_output,
)
from sqltree.dmx.rewriting.bindings import ModelBinding, prune_to_root
from sqltree.dmx.rewriting.cases_table import bind_cases
from sqltree.dmx.rewriting.content import ContentTable, may_read_details
from sqltree.dmx.rewriting.flattening import RecordArrayColumns
from sqltree.dmx.rewriting.keywords import CLAUSE_KEYWORDS, NON_TABLE_KEYWORDS, parse_alias
from sqltree.dmx.rewriting.model_table import ModelTable
from sqltree.dmx.rewriting.placeholders import Placeholders
from sqltree.dmx.rewriting.prediction_join import PredictionJoinRewriter
from sqltree.dmx.rewriting.relations import (
    Cte,
    is_relation,
    resolve_identifier,
)
from sqltree.dmx.rewriting.states_table import bind_states
from sqltree.dmx.rewriting.table_functions import accept_function_name, call_table_function
from sqltree.engines.base import Engine
from sqltree.errors import SqltreeError
from sqltree.sql.dialects import format_select_list

_MODEL_TABLE_NAMES = ("CONTENT", "DIMENSION_CONTENT", "CASES", "SAMPLE_CASES", "PMML")
# The DMX functions of other algorithms, and of predictable nested tables.
# fmt: off
_UNSUPPORTED_FUNCTIONS = frozenset([
    "PREDICTASSOCIATION", "PREDICTSEQUENCE", "PREDICTTIMESERIES", "PREDICTCASELIKELIHOOD", "CLUSTER",
    "CLUSTERDISTANCE", "CLUSTERPROBABILITY", "TOPSUM", "TOPPERCENT", "BOTTOMSUM", "BOTTOMPERCENT",
])
# fmt: on


@dataclass
class FromClauseRewriter:
    """Replaces the references to mining models in one FROM clause with SQL, and records each model and its source."""

    catalog: Catalog
    placeholders: Placeholders
    record_arrays: RecordArrayColumns
    ctes: Sequence[Cte]
    rewrite_expression: Callable[[Sequence[Token]], None]  # rewrites ordinary SQL inside a model reference
    rewrite_source: Callable[[SourceClause], None]
    resolve_source: Callable[[SourceClause], str]  # returns a table name, a path or a self-contained query
    bindings: list[ModelBinding] = field(default_factory=list)
    tables: list[ModelTable] = field(default_factory=list)
    model_tokens: list[Token] = field(default_factory=list)  # the tokens of all model references
    table_tokens: list[Token] = field(default_factory=list)  # the first token of each other named table
    constant_functions: list[str] = field(default_factory=list)  # the table functions replaced by their rows
    version_ids: list[str] = field(default_factory=list)  # the model versions that score rows
    table_count: int = 0  # all the items of the FROM clause
    _tokens_by_table: list[list[Token]] = field(default_factory=list)  # in the order of `tables`

    @property
    def _engine(self) -> Engine:
        return self.catalog.engine

    def _quote_name(self, name: str) -> str:
        return self._engine.dialect.quote_identifier(name)

    def rewrite_models(self, stream: TokenStream, is_select: bool) -> None:
        """Scan `stream`, the tokens of one statement, and replace the model references in its FROM clause with SQL,
        in place. `is_select` is False for an UPDATE or DELETE.
        """
        is_in_from_clause, previous_token_text = False, ""
        while not stream.is_at_end:
            token_text = stream.next_key
            # A name may look like a keyword.
            keyword = "" if previous_token_text in (".", "AS") else token_text
            starts_from_clause = keyword == "FROM" and previous_token_text != "DISTINCT"
            is_in_from_clause = starts_from_clause or (is_in_from_clause and keyword not in CLAUSE_KEYWORDS)
            previous_token_text = token_text
            stream.index += 1
            if starts_from_clause or (is_in_from_clause and keyword in ("JOIN", ",")):
                self._rewrite_table_reference(stream, is_select)

    def rewrite_model_tables(self) -> None:
        """Replace each of `tables` with its subquery. Call this after rewriting the SELECT's functions."""
        for table, tokens in zip(self.tables, self._tokens_by_table, strict=True):
            replace_output(tokens, f"({table.build_query()}) AS {self._quote_name(table.alias)}")

    def _add_table(self, table: ModelTable, tokens: list[Token]) -> None:
        self.tables.append(table)
        self._tokens_by_table.append(tokens)
        for name, record_type in table.record_types.items():
            self.record_arrays.register_column(name, record_type)

    def _rewrite_table_reference(self, stream: TokenStream, is_select: bool) -> None:
        """Rewrite and consume the next FROM item if it refers to a model. Otherwise consume nothing."""
        self.table_count += 1
        start_index, name_token = stream.index, stream.peek_token()
        if function_name := accept_function_name(stream):
            self._rewrite_table_function(stream, function_name, start_index)
            return
        if name_token is None or not name_token.is_name:
            return
        if name_token.value and self._try_rewrite_model(stream, is_select):
            self.model_tokens += stream.get_tokens_since(start_index)
        else:
            stream.index = start_index
            self.table_tokens.append(name_token)

    def _rewrite_table_function(self, stream: TokenStream, function_name: str, start_index: int) -> None:
        """Consume the arguments and alias of the table function that starts at `start_index`, and replace the call
        with a subquery.
        """
        query, is_constant, version_ids = call_table_function(
            self.catalog, function_name, stream, self.resolve_source
        )
        self.version_ids += version_ids
        if is_constant:
            self.constant_functions.append(function_name)
        alias = parse_alias(stream) or function_name.partition(".")[2]
        tokens = stream.get_tokens_since(start_index)
        replace_output(tokens, f"({query}) AS {self._quote_name(alias)}")
        self.model_tokens += tokens

    def _try_rewrite_model(self, stream: TokenStream, is_select: bool) -> bool:
        """If the next FROM item in `stream` refers to a mining model or structure, rewrite it and return True.

        Otherwise return False, and the caller must rewind `stream`. `is_select` is False in an UPDATE or DELETE.
        """
        start_index, name_token = stream.index, stream.tokens[stream.index]
        object_name = name_token.value
        stream.index += 1
        version = parse_version(stream) if matches_version(stream) else None
        if stream.accept_keys("."):
            return self._try_bind_model_table(stream, start_index, version, is_select)
        if stream.matches_keys("(") or name_token.key in NON_TABLE_KEYWORDS:
            return False
        alias = parse_alias(stream) or resolve_identifier(name_token, self._engine.dialect)
        is_natural_join = stream.accept_keys("NATURAL", "PREDICTION", "JOIN")
        if is_natural_join or stream.accept_keys("PREDICTION", "JOIN"):
            # `FROM t prediction JOIN u` is also ordinary SQL, in which `prediction` is an alias.
            if not is_natural_join and not self._is_model(object_name) and self._is_table(object_name):
                return False
            _check_functions_supported(stream)
            model_version = self.catalog.get_version(object_name, version)
            model_version.get_trained_models()  # raises if the model is untrained
            self.version_ids.append(model_version.id)
            replace_output(stream.get_tokens_since(start_index), "")
            join_rewriter = PredictionJoinRewriter(
                self._engine,
                self.placeholders,
                self.record_arrays,
                self.ctes,
                self.rewrite_expression,
                self.rewrite_source,
            )
            self.bindings.append(join_rewriter.rewrite_join(stream, model_version, alias, is_natural_join))
            return True
        # Each expect_keys below reports an incomplete NATURAL PREDICTION JOIN.
        if stream.matches_keys("NATURAL", "PREDICTION"):
            stream.expect_keys("NATURAL", "PREDICTION", "JOIN")
        if not is_select or self._is_table(object_name) or not self._is_model(object_name):
            return False
        if stream.accept_keys("NATURAL") or stream.matches_keys("PREDICTION"):
            stream.expect_keys("PREDICTION", "JOIN")
        _check_functions_supported(stream)
        model_version, tokens = (
            self.catalog.get_version(object_name, version),
            stream.get_tokens_since(start_index),
        )
        if "DISTINCT" in get_keys(stream.tokens[:3]):
            self._add_table(
                bind_states(self.catalog, model_version, alias, stream.tokens[:start_index]), tokens
            )
        else:
            self._rewrite_sourceless_model(tokens, model_version, alias)
        return True

    def _is_model(self, name: str) -> bool:
        return self.catalog.find_version(name, load_models=False) is not None

    def _is_table(self, name: str) -> bool:
        return any(cte.name.lower() == name.lower() for cte in self.ctes) or is_relation(self._engine, name)

    def _rewrite_sourceless_model(self, tokens: list[Token], model_version: ModelVersion, alias: str) -> None:
        """Replace `tokens`, a model named in FROM without a PREDICTION JOIN, with a one-row subquery that returns the
        prediction of the model's root node.
        """
        root_only_version = replace(
            model_version,
            target_models=tuple(map(prune_to_root, model_version.get_trained_models())),
            id=f"{model_version.id} root",  # the id is part of the SQL cache's keys
        )
        binding = ModelBinding(self._engine, root_only_version, self.placeholders, alias, "")
        self.bindings.append(binding)
        select_list = format_select_list(binding.build_output_columns())
        replace_output(tokens, f"(SELECT {select_list}) AS {self._quote_name(alias)}")

    def _try_bind_model_table(
        self, stream: TokenStream, name_token_index: int, version: VersionSelector, is_select: bool
    ) -> bool:
        """Add `name.CONTENT` or `name.CASES` to `tables` and return True, or return False for a schema-qualified table.

        The name is the token at `name_token_index`, and `stream` is positioned after the dot.
        """
        name_token, dialect = stream.tokens[name_token_index], self._engine.dialect
        object_name, table_name = name_token.value, stream.next_key
        stream.index += 1
        if (
            table_name not in _MODEL_TABLE_NAMES
            or stream.next_key in (".", "(")
            or is_relation(self._engine, object_name, table_name)
        ):
            return False
        if not is_select:
            raise SqltreeError(
                f"A model's .{table_name} can only be read. DELETE FROM {object_name} empties it."
            )
        if table_name in ("SAMPLE_CASES", "PMML"):
            raise SqltreeError(
                f"A model's .{table_name} is not supported. Use .CASES, .CONTENT or model.to_pmml()."
            )
        alias = parse_alias(stream) or resolve_identifier(name_token, dialect)
        table: ModelTable
        if table_name != "CASES":
            model_version = self.catalog.get_version(object_name, version)
            table = ContentTable(alias, dialect, model_version, may_read_details(stream.statement.tokens))
        elif version is not None:
            raise SqltreeError("Cases are kept for a model's newest version only. Leave VERSION out.")
        else:
            table = bind_cases(self.catalog, self.placeholders, object_name, alias)
        self._add_table(table, stream.get_tokens_since(name_token_index))
        return True


def _check_functions_supported(stream: TokenStream) -> None:
    """Raise SqltreeError if the SELECT in `stream`, which reads a model, calls an unsupported DMX function."""
    for token, next_token in pairwise(iter_tokens(stream.tokens)):
        if token.key in _UNSUPPORTED_FUNCTIONS and next_token.key == "(":
            raise TokenStream(stream.statement, [token]).make_unsupported_error(
                f"The function {token.text}", "A decision tree predicts one value for each case."
            )
