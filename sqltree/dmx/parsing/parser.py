"""A recursive-descent parser for the mining commands. Queries are handled by `sqltree.dmx.rewriting`."""

from collections.abc import Callable, Sequence

from sqltree.dmx.definitions import UsingClause
from sqltree.dmx.parsing import ast, clauses, columns, procedures
from sqltree.dmx.parsing.ast import Command, MiningObjectType
from sqltree.dmx.parsing.clauses import EXPECTED_MODEL_NAME
from sqltree.dmx.parsing.releases import parse_activate, parse_release_clause, parse_retrain
from sqltree.dmx.parsing.token_stream import TokenStream
from sqltree.dmx.parsing.tokenizer import Statement
from sqltree.errors import SqltreeError

# Tells whether a name after INSERT INTO or DELETE FROM is a model or a structure. None means a table. It takes
# the name, and in a list any suffix such as CONTENT.
type ObjectTypeResolver = Callable[[str, Sequence[str]], MiningObjectType | None]

_EXPECTED_STRUCTURE_NAME = "the name of a mining structure"
_OBJECT_SUFFIXES = ("CONTENT", "CASES", "COLUMN_VALUES")


def parse_command(statement: Statement, resolve_object_type: ObjectTypeResolver) -> Command | None:
    """Return the mining command in `statement`, or None if it is a query or ordinary SQL."""
    stream = TokenStream(statement, statement.tokens)
    command = _dispatch_on_keywords(stream, resolve_object_type)
    if command:
        stream.expect_end()
    return command


def _dispatch_on_keywords(stream: TokenStream, resolve_object_type: ObjectTypeResolver) -> Command | None:
    """Parse and return the mining command that the next keywords of `stream` begin, or None if they begin other SQL."""
    if stream.accept_keys("CREATE", "MINING"):
        return _parse_create(stream, replace=False)
    if stream.accept_keys("CREATE", "OR", "REPLACE", "MINING"):
        return _parse_create(stream, replace=True)
    if stream.matches_keys("CREATE", "SESSION", "MINING") or stream.matches_keys("RENAME", "MINING"):
        raise stream.make_unsupported_error(
            "CREATE SESSION" if stream.next_key == "CREATE" else "RENAME",
            "Create the model under the name you want, and drop it when done.",
        )
    if stream.accept_keys("ALTER", "MINING"):
        return _parse_add_model(stream)
    if stream.accept_keys("INSERT", "INTO"):
        return _parse_insert(stream, resolve_object_type)
    if stream.accept_keys("DELETE", "FROM"):
        return _parse_delete(stream, resolve_object_type)
    if stream.accept_keys("SELECT", "*", "INTO"):
        return _parse_copy_model(stream)
    if stream.accept_keys("DROP", "MINING"):
        object_type = _parse_object_type(stream)
        if_exists = stream.accept_keys("IF", "EXISTS")
        object_name = _parse_object_name(stream, object_type)
        if object_type == "MODEL" and (version := clauses.parse_version(stream)):
            return ast.DropVersion(object_name, version, if_exists)
        return ast.DropObject(object_type, object_name, if_exists)
    if stream.accept_keys("ACTIVATE"):
        return parse_activate(stream)
    if stream.accept_keys("RETRAIN"):
        return parse_retrain(stream)
    if stream.accept_keys("SHOW", "MINING"):
        return _parse_show(stream) if stream.matches_name() else None
    if stream.accept_keys("EXPORT"):
        return None if stream.next_key == "DATABASE" else _parse_export(stream)
    if stream.accept_keys("IMPORT"):
        return None if stream.next_key in ("DATABASE", "FOREIGN") else _parse_import(stream)
    if stream.accept_keys("TUNE"):
        return _parse_tune(stream)
    if stream.accept_keys("EVALUATE"):
        return _parse_evaluate(stream)
    if stream.accept_keys("CALL", "SYSTEMGETCROSSVALIDATIONRESULTS"):
        return procedures.parse_cross_validation(stream.enter_group())
    if stream.accept_keys("CALL", "SYSTEMGETACCURACYRESULTS"):
        return procedures.parse_accuracy(stream.enter_group())
    if stream.next_key == "CALL" and stream.peek_key(1).startswith("SYSTEMGETCLUSTER"):
        raise stream.make_unsupported_error(stream.tokens[1].text, "It measures clustering models.")
    if (
        stream.accept_keys("UPDATE")
        and stream.peek_key(2) == "CONTENT"
        and _parse_object_reference(stream, resolve_object_type)
    ):
        raise stream.make_unsupported_error(
            "UPDATE of a model's .CONTENT", "A node's caption is its condition."
        )
    return None


def _parse_object_type(stream: TokenStream) -> MiningObjectType:
    return "MODEL" if stream.read_keyword(("MODEL", "STRUCTURE")) == "MODEL" else "STRUCTURE"


def _parse_object_name(stream: TokenStream, object_type: MiningObjectType) -> str:
    return stream.read_name(EXPECTED_MODEL_NAME if object_type == "MODEL" else _EXPECTED_STRUCTURE_NAME)


def _parse_object_reference(
    stream: TokenStream, resolve_object_type: ObjectTypeResolver
) -> tuple[MiningObjectType, str] | None:
    """Parse `[MINING MODEL | MINING STRUCTURE] name`. Return its type and name, or None for a table."""
    if stream.matches_keys("MINING", "MODEL") or stream.matches_keys("MINING", "STRUCTURE"):
        stream.expect_keys("MINING")
        object_type = _parse_object_type(stream)
        return object_type, _parse_object_name(stream, object_type)
    token = stream.peek_token()
    suffixes = [stream.peek_key(2)] if stream.peek_key(1) == "." else []
    if token is None or not token.is_name or not set(suffixes) <= set(_OBJECT_SUFFIXES):
        return None
    resolved_type = resolve_object_type(token.value, suffixes)
    return (resolved_type, stream.read_name(EXPECTED_MODEL_NAME)) if resolved_type else None


def _parse_create(stream: TokenStream, replace: bool) -> Command:
    if replace and stream.matches_keys("STRUCTURE"):
        raise stream.make_unsupported_error(
            "OR REPLACE for a structure", "DROP MINING STRUCTURE drops it and its models."
        )
    object_type = _parse_object_type(stream)
    object_name = _parse_object_name(stream, object_type)
    if object_type == "STRUCTURE":
        return ast.CreateStructure(object_name, columns.parse_structure_definition(stream))
    if stream.matches_keys("("):
        definitions = columns.parse_column_definitions(stream)
        using_clause = clauses.parse_using_clause(stream)
        return ast.CreateModel(
            object_name, replace, definitions, using_clause, clauses.parse_with_clause(stream)
        )
    if stream.matches_keys("FROM", "PMML"):
        raise stream.make_unsupported_error("PMML", "IMPORT reads the files that EXPORT writes.")
    if not stream.accept_keys("PREDICT"):
        raise stream.make_syntax_error("PREDICT or a list of columns")
    target_names = [stream.read_name("the column to predict")]
    while stream.accept_keys(","):
        target_names.append(stream.read_name("a column to predict"))
    has_using_clause = stream.matches_keys("USING")
    using_clause = clauses.parse_using_clause(stream) if has_using_clause else UsingClause()
    release = parse_release_clause(stream)
    if not stream.accept_keys("AS"):
        raise stream.make_syntax_error("AS" if has_using_clause else "USING or AS")
    source = clauses.check_flat_source(clauses.parse_final_source(stream))
    return ast.CreateShortFormModel(object_name, replace, tuple(target_names), using_clause, release, source)


def _parse_tune(stream: TokenStream) -> Command:
    replace_existing = stream.accept_keys("OR", "REPLACE")
    stream.expect_keys("MINING", "MODEL")
    model_name = stream.read_name(EXPECTED_MODEL_NAME)
    stream.expect_keys("PREDICT")
    target_name = stream.read_name("the column to predict")
    using_clause = clauses.parse_using_clause(stream) if stream.matches_keys("USING") else UsingClause()
    space = clauses.parse_parameters(stream) if stream.accept_keys("SPACE") else None
    trial_count = stream.read_integer("a number of trials") if stream.accept_keys("TRIALS") else None
    release = parse_release_clause(stream)
    if not stream.accept_keys("AS"):
        raise stream.make_syntax_error("USING, SPACE, TRIALS or AS, in that order")
    source = clauses.check_flat_source(clauses.parse_final_source(stream))
    return ast.TuneModel(
        model_name, replace_existing, target_name, using_clause, space, trial_count, release, source
    )


def _parse_add_model(stream: TokenStream) -> Command:
    stream.expect_keys("STRUCTURE")
    structure_name = stream.read_name(_EXPECTED_STRUCTURE_NAME)
    stream.expect_keys("ADD", "MINING", "MODEL")
    model_name = stream.read_name(EXPECTED_MODEL_NAME)
    references: tuple[ast.StructureColumnReference, ...] = ()
    if stream.matches_keys("("):
        references = stream.enter_group().read_comma_separated(columns.parse_column_reference)
    using_clause = clauses.parse_using_clause(stream)
    return ast.AddModel(
        structure_name, model_name, references, using_clause, clauses.parse_with_clause(stream)
    )


def _parse_copy_model(stream: TokenStream) -> Command | None:
    if stream.peek_key(1) != "USING":  # ordinary SELECT INTO
        return None
    new_model_name = stream.read_name(EXPECTED_MODEL_NAME)
    using_clause = clauses.parse_using_clause(stream)
    with_clause = clauses.parse_with_clause(stream)
    stream.expect_keys("FROM")
    return ast.CopyModel(new_model_name, stream.read_name(EXPECTED_MODEL_NAME), using_clause, with_clause)


def _parse_insert(stream: TokenStream, resolve_object_type: ObjectTypeResolver) -> Command | None:
    type_and_name = _parse_object_reference(stream, resolve_object_type)
    if type_and_name is None:
        return None
    object_type, object_name = type_and_name
    next_token = stream.peek_token()
    if next_token is None:
        return ast.InsertInto(object_type, object_name, (), None)
    if next_token.key == ".":
        raise stream.make_unsupported_error(
            "INSERT INTO .COLUMN_VALUES", "A column's states are read from the cases."
        )
    is_subquery = bool(next_token.children) and next_token.children[0].key in clauses.QUERY_START_KEYWORDS
    has_column_list = next_token.key == "(" and not is_subquery
    column_names, nested_names = columns.parse_insert_columns(stream) if has_column_list else ((), {})
    return ast.InsertInto(
        object_type, object_name, column_names, clauses.parse_final_source(stream), nested_names
    )


def _parse_delete(stream: TokenStream, resolve_object_type: ObjectTypeResolver) -> Command | None:
    type_and_name = _parse_object_reference(stream, resolve_object_type)
    if type_and_name is None:
        return None
    object_type, object_name = type_and_name
    suffix = stream.read_keyword(("CONTENT", "CASES")) if stream.accept_keys(".") else None
    if suffix == "CASES" and object_type == "MODEL":
        raise SqltreeError(
            f"The cases of {object_name!r} belong to its structure. Use DELETE FROM MINING STRUCTURE."
        )
    return ast.DeleteFrom(object_type, object_name, keeps_models=suffix == "CASES")


def _parse_show(stream: TokenStream) -> Command:
    keyword = stream.read_keyword(("MODELS", "STRUCTURES", "MODEL"))
    if keyword == "STRUCTURES":
        return ast.ShowStructures()
    return ast.ShowModels(stream.read_name(EXPECTED_MODEL_NAME) if keyword == "MODEL" else None)


def _parse_export(stream: TokenStream) -> Command:
    replace_existing = stream.accept_keys("OR", "REPLACE")
    if stream.matches_keys("MINING", "STRUCTURE"):
        raise stream.make_unsupported_error("Exporting a structure", "Export each of its models.")
    model_name, version = clauses.parse_model_reference(stream)
    stream.expect_keys("TO")
    path = stream.read_string("a file name")
    stream.accept_keys("WITH", "DEPENDENCIES")  # a model needs no other object to predict
    return ast.ExportModel(model_name, version, path, replace_existing)


def _parse_import(stream: TokenStream) -> Command:
    replace_existing = stream.accept_keys("OR", "REPLACE")
    model_name = stream.read_name(EXPECTED_MODEL_NAME) if stream.accept_keys("MINING", "MODEL") else None
    stream.expect_keys("FROM")
    return ast.ImportModel(
        stream.read_string("a file name"), model_name, replace_existing, parse_release_clause(stream)
    )


def _parse_evaluate(stream: TokenStream) -> Command:
    model_name, version = clauses.parse_model_reference(stream)
    options = clauses.parse_parameters(stream) if stream.accept_keys("USING") else {}
    if stream.is_at_end:
        return ast.EvaluateModel(model_name, version, options, None)
    stream.expect_keys("ON")
    return ast.EvaluateModel(model_name, version, options, clauses.parse_final_source(stream))
