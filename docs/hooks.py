"""What MkDocs needs to build the site from pages that are written to be read in the repository."""

import atexit
import inspect
import re
import shutil
import tempfile
from pathlib import Path

import griffe
import numpy as np
from mkdocs.plugins import event_priority
from mkdocs.structure.files import File

import thunkline as tl

ROOT = Path(__file__).parents[1]
#: The classes that users get from calls, and never import.
RETURNED = {
    *("Descriptor", "DeviceArray", "Explanation", "Footprint", "Port", "Profile", "Stateful"),
}


@event_priority(100)  # Before mkdocstrings reads its settings.
def on_config(config):
    """Copies the package's source to a folder of its name, where mkdocstrings reads it."""
    folder = tempfile.mkdtemp(prefix="thunkline-reference-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    config.plugins["mkdocstrings"].config.handlers["python"]["paths"] = [folder]
    copy = Path(folder, "thunkline")
    folders = [path.parent for path in ROOT.glob("*/__init__.py")]
    for path in [*ROOT.glob("*.py"), *(path for x in folders for path in x.rglob("*.py"))]:
        target = copy / path.relative_to(ROOT)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, target)


def on_files(files, config):
    """Adds the changelog and the examples, which lie outside docs/, as pages."""
    changelog = (ROOT / "CHANGELOG.md").read_text("utf-8").replace("](docs/", "](")
    files.append(File.generated(config, "changelog.md", content=changelog))
    for path in ROOT.glob("examples/*.py"):
        page = f"# examples/{path.name}\n\n````python\n{path.read_text('utf-8')}````\n"
        files.append(File.generated(config, f"examples/{path.stem}.md", content=page))


def on_page_markdown(markdown, **_):
    """Points the links that leave docs/ at the pages that `on_files` adds."""
    markdown = re.sub(r"\.\./examples/(\w+)\.py\)", r"examples/\1.md)", markdown)
    return markdown.replace("../CHANGELOG.md", "changelog.md")


class PublicNames(griffe.Extension):
    """Tells mkdocstrings of the public names that it cannot find by reading the source."""

    def on_package(self, *, pkg, **_):
        for found in list(_classes(pkg)):
            if found.name in RETURNED:
                pkg.set_member(found.name, griffe.Alias(found.name, found))
        _add_function(pkg, "atomic_add", tl.atomic_add)
        # NumPy documents the other ops.
        pkg["ops"].exports = [x for x in tl.ops.__all__ if x == "copy" or not hasattr(np, x)]
        for name in pkg["ops"].exports:
            _add_function(pkg["ops"], name, getattr(tl.ops, name))


def _classes(module):
    for member in module.members.values():
        if not member.is_alias:
            if member.is_class:
                yield member
            elif member.is_module:
                yield from _classes(member)


def _add_function(module, name, function):
    parameters = [
        griffe.Parameter(
            x.name,
            kind=griffe.ParameterKind[x.kind.name.lower()],
            default=None if x.default is x.empty else repr(x.default),
        )
        for x in inspect.signature(function).parameters.values()
    ]
    model = module.docstring
    text = griffe.Docstring(
        inspect.getdoc(function), parser=model.parser, parser_options=model.parser_options
    )
    module.set_member(
        name, griffe.Function(name, parameters=griffe.Parameters(*parameters), docstring=text)
    )
