"""Rewrite the files that quote the program: `python docs/regenerate.py`. A test fails when they are stale."""

import inspect
import re
from pathlib import Path
from textwrap import fill

import sqltree
from sqltree.learn.parameters import OPTIONS
from sqltree.learn.presets import PRESETS
from sqltree.sources.result import Result

ROOT = Path(__file__).resolve().parent.parent

CREATE_WEATHER_TABLE = """CREATE TABLE weather AS FROM (VALUES
  ('sunny', 85, false, 'no'), ('sunny', 90, true, 'no'), ('overcast', 86, false, 'yes'),
  ('rain', 96, false, 'yes'), ('rain', 80, false, 'yes'), ('rain', 70, true, 'no'),
  ('overcast', 65, true, 'yes'), ('sunny', 95, false, 'no'), ('sunny', 70, false, 'yes'),
  ('rain', 80, false, 'yes'), ('sunny', 70, true, 'yes'), ('overcast', 90, true, 'yes'),
  ('overcast', 75, false, 'yes'), ('rain', 91, true, 'no')
) AS days(outlook, humidity, windy, play)"""


def build_tiny_fit_script() -> str:
    with sqltree.connect() as db:
        db.sql(CREATE_WEATHER_TABLE)
        with db.trace() as statements:
            model = db.train("weather", target="play", algorithm="id3")
    scoring_query = f"SELECT *, {model.to_sql(pretty=True)} AS prediction\nFROM weather"
    fit_sql = re.sub(r"sqltree_[0-9a-f]{8}_", "sqltree_", ";\n\n".join(statements))
    fit_lines = re.sub(r"(?<=\S) (FROM|JOIN|UNION ALL) ", r"\n\1 ", fit_sql).splitlines()
    wrapped_sql = "\n".join(
        fill(line, 110, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False)
        for line in fit_lines
    )
    tree_comment = "\n".join(f"-- {line}".rstrip() for line in str(model).splitlines())
    return (
        '-- Every statement of db.train("weather", target="play", algorithm="id3"), on Quinlan\'s table.\n'
        "-- Written by docs/regenerate.py, which breaks long lines and drops the random part of table names.\n\n"
        f"{CREATE_WEATHER_TABLE};\n\n-- The fit.\n\n{wrapped_sql};\n\n{tree_comment}\n\n{scoring_query};\n"
    )


def train_penguin_tree() -> sqltree.Model:
    with sqltree.connect() as db:
        return db.train(ROOT / "examples" / "penguins.csv", target="species", max_depth=2)


def build_option_table() -> str:
    lines = ["| Option | Default | Meaning |", "| --- | --- | --- |"]
    for name, option in OPTIONS.items():
        default = "" if option.default in (None, ()) else f"`{option.default!r}`"
        lines.append(f"| `{name}` | {default} | {option.metadata['help']} |")
    return "\n".join(lines)


def build_preset_table() -> str:
    lines = ["| Algorithm | Sets |", "| --- | --- |"]
    for name, preset in PRESETS.items():
        settings = ", ".join(f"`{key}={value!r}`" for key, value in preset.items() if key in OPTIONS)
        lines.append(f"| `{name}` | {settings} |")
    return "\n".join(lines)


def build_method_table(public_class: type, excluded_names: tuple[str, ...] = ()) -> str:
    """Return a row for each public method of a class: its signature, and its docstring's first paragraph."""
    lines = ["| Method | Description |", "| --- | --- |"]
    for name, member in vars(public_class).items():
        if isinstance(member, classmethod):
            member = member.__func__
        if inspect.isfunction(member) and not name.startswith("_") and name not in excluded_names:
            _, *parameters = inspect.signature(member).parameters.values()
            signature = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
            summary = " ".join(inspect.getdoc(member).split("\n\n")[0].split())
            lines.append(f"| `{name}{signature}` | {summary} |")
    return "\n".join(lines)


def replace_sections(path: Path, **sections: str) -> str:
    """Return a page with the text between each `<!-- name -->` and `<!-- /name -->` replaced."""
    page = path.read_text(encoding="utf-8")
    for name, content in sections.items():
        before, _, after = re.split(f"<!-- /?{name} -->", page)
        page = f"{before}<!-- {name} -->\n{content}\n<!-- /{name} -->{after}"
    return page


def generate_files() -> dict[Path, str]:
    readme, options, api = ROOT / "README.md", ROOT / "docs" / "options.md", ROOT / "docs" / "api.md"
    model = train_penguin_tree()
    return {
        readme: replace_sections(readme, penguins=f"```text\n{model}\n\n{model.to_sql(pretty=True)}\n```"),
        ROOT / "docs" / "penguins.svg": model.to_svg(),
        options: replace_sections(options, options=build_option_table(), presets=build_preset_table()),
        api: replace_sections(
            api,
            session=build_method_table(sqltree.Session),
            model=build_method_table(sqltree.Model, excluded_names=("from_data",)),
            result=build_method_table(Result, excluded_names=("open_query", "open_file_query")),
        ),
        ROOT / "sql" / "tiny_fit.sql": build_tiny_fit_script(),
    }


if __name__ == "__main__":
    for path, text in generate_files().items():
        path.write_text(text, encoding="utf-8")
