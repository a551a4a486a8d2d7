"""Parsers for the statements and clauses that stage, activate and retrain a model's versions."""

from sqltree.dmx.parsing import ast, clauses
from sqltree.dmx.parsing.token_stream import TokenStream


def parse_release_clause(stream: TokenStream) -> ast.ReleaseClause:
    """Parse `[INACTIVE] [COMMENT 'text'] [EVALUATE ON source]`, in any order."""
    activate, comment, test_source = True, None, None
    while True:
        if activate and stream.accept_keys("INACTIVE"):
            activate = False
        elif comment is None and stream.accept_keys("COMMENT"):
            comment = stream.read_string("a comment")
        elif test_source is None and stream.accept_keys("EVALUATE", "ON"):
            test_source = clauses.parse_source(stream)
        else:
            return ast.ReleaseClause(activate, comment, test_source)


def parse_activate(stream: TokenStream) -> ast.ActivateVersion:
    """Parse `MINING MODEL name@version [WHERE condition]`."""
    model_name, version = clauses.parse_model_reference(stream)
    if version is None:
        raise stream.make_syntax_error("a version, such as @3, @latest or @previous")
    if not stream.accept_keys("WHERE"):
        return ast.ActivateVersion(model_name, version, [])
    if stream.is_at_end:
        raise stream.make_syntax_error("a condition")
    return ast.ActivateVersion(model_name, version, stream.read_remaining())


def parse_retrain(stream: TokenStream) -> ast.RetrainModel:
    """Parse `MINING MODEL name[@version] [release clause] [AS source]`."""
    model_name, version = clauses.parse_model_reference(stream)
    release = parse_release_clause(stream)
    source = clauses.parse_final_source(stream) if stream.accept_keys("AS") else None
    return ast.RetrainModel(model_name, version, release, source)
