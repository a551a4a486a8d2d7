"""Decision-tree mining inside the database."""

from typing import TYPE_CHECKING, Any

from sqltree.errors import FrozenViewWarning, SqltreeError, UnseenValuesWarning
from sqltree.model.related import Aggregate, Related
from sqltree.session import Session, connect
from sqltree.sources.files.options import File
from sqltree.trained_model import Model
lazy from sqltree import ipython_magic

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

    from sqltree.estimators import TreeClassifier as TreeClassifier
    from sqltree.estimators import TreeRegressor as TreeRegressor

# The estimators are left out, so that `import *` works without scikit-learn.
__all__ = [
    "Aggregate",
    "File",
    "FrozenViewWarning",
    "Model",
    "Related",
    "Session",
    "SqltreeError",
    "UnseenValuesWarning",
    "connect",
]


def __getattr__(name: str) -> Any:
    if name not in ("TreeClassifier", "TreeRegressor"):
        raise AttributeError(f"module 'sqltree' has no attribute {name!r}")
    try:
        from sqltree import estimators
    except ImportError as error:
        raise SqltreeError(
            f"sqltree.{name} needs scikit-learn 1.10 or later: pip install 'scikit-learn>=1.10'. ({error})"
        ) from error
    return getattr(estimators, name)


def load_ipython_extension(shell: InteractiveShell) -> None:
    """Register the `%%sqltree` cell magic. IPython calls this on `%load_ext sqltree`."""
    ipython_magic.load_ipython_extension(shell)
