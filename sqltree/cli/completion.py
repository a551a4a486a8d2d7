"""Tab completion in the shell."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document

from sqltree.dmx.rewriting.decisions import PROFIT_FUNCTION_NAME
from sqltree.dmx.rewriting.functions import PREDICTION_FUNCTIONS
from sqltree.dmx.table_functions import TABLE_FUNCTIONS
from sqltree.errors import SqltreeError
from sqltree.learn.parameters import OPTIONS
from sqltree.learn.presets import PRESETS
from sqltree.session import Session

_KEYWORDS = (
    "ACTIVATE COMMENT CONTENT CREATE DELETE DROP EVALUATE EXPORT FROM GROUP IMPORT INACTIVE INSERT INTO JOIN LIMIT "
    "MINING MODEL MODELS NATURAL ORDER PREDICT PREDICTION REPLACE RETRAIN SELECT SHOW STRUCTURE TABLE TUNE USING VIEW WHERE"
)


class SqlCompleter(Completer):
    """Completes `commands`, the shell's dot commands, and the keywords, functions, options and names in `db`."""

    def __init__(self, db: Session, commands: Iterable[str]) -> None:
        self._db = db
        self._fixed_words = [
            *commands,
            *_KEYWORDS.split(),
            *TABLE_FUNCTIONS,
            *PREDICTION_FUNCTIONS,
            PROFIT_FUNCTION_NAME,
            *PRESETS,
            *OPTIONS,
        ]

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        """Yield the words that start with the one before the cursor, or with its part after the last dot."""
        qualified_prefix = re.split(r"[^\w.$]", document.text_before_cursor)[-1]
        words = dict.fromkeys([*self._list_database_names(document.text), *self._fixed_words])
        for prefix in (qualified_prefix, qualified_prefix.rpartition(".")[2]):
            if matches := [word for word in words if word.strip('"').lower().startswith(prefix.lower())]:
                yield from (Completion(word, -len(prefix)) for word in matches)
                return

    def _list_database_names(self, input_text: str) -> list[str]:
        """Return the models, the tables, and the columns of the tables that `input_text` names, quoted if need be."""
        engine, names = self._db.engine, []
        input_words = set(re.findall(r"\w+", input_text.lower()))
        with suppress(SqltreeError):  # as in an aborted transaction
            for _, schema, name, _ in engine.list_relations():
                names.append(name)
                if name.lower() in input_words:
                    relation_sql = engine.dialect.quote_qualified_name([schema, name])
                    names += (column for column, _ in engine.describe_query(f"SELECT * FROM {relation_sql}"))
            names.extend(self._db.list()["name"])
        plain_pattern = r"[a-z_][a-z0-9_]*" if engine.dialect.folds_unquoted_names else r"[^\W\d]\w*"
        return [
            name if re.fullmatch(plain_pattern, name) else engine.dialect.quote_identifier(name)
            for name in names
        ]
