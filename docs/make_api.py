"""Writes docs/api.md from the docstrings of the public names. It reads the source, and so imports no framework."""

import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

import griffe

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "api.md"
_WIDTH = 100

_INTRODUCTION = """\
# Python API

Every public class and function, from its docstring. The [tutorial](tutorial.md) shows them in use.
`make docs` writes this page, so make changes in the docstrings.
"""

_LOADER_MEMBERS = ("report", "set_epoch", "state_dict", "load_state_dict", "skip", "describe", "close")
# Classes also have plainly named members that only other layers use, so those that users may rely on are listed.
_MEMBERS = {
    "tiercache.Cache": ("read", "read_many", "open", "list", "local", "close"),
    "tiercache.Dataset": ("keys", "classes", "skipped", "select", "save"),
    "tiercache.ObjectInfo": ("key",),
    "tiercache_adapters.dali.Loader": ("external_source", "state_dict"),
    "tiercache_adapters.grain.Loader": ("to_dataset",),
    "tiercache_adapters.huggingface.Trainer": ("train",),
    "tiercache_adapters.numpy.Loader": _LOADER_MEMBERS,
    "tiercache_adapters.tensorflow.Loader": ("to_dataset", "state_dict"),
    "tiercache_adapters.torch.DatasetFolder": ("find_classes", "make_dataset"),
    "tiercache_adapters.torch.Loader": (*_LOADER_MEMBERS, "batch_size", "sampler"),
    "tiercache_adapters.torch.PrefetchSampler": ("state_dict", "load_state_dict"),
    "tiercache_adapters.torch.Sampler": ("set_epoch", "state_dict"),
}
# Users get these from a function, and do not call their constructors.
_NOT_CONSTRUCTED = ("tiercache.Cache", "tiercache.Dataset")


def public_modules() -> list[griffe.Module]:
    """Return `tiercache`, `tiercache.decoders` and each adapter."""
    loader = griffe.GriffeLoader(search_paths=[ROOT, ROOT / "adapters"], allow_inspection=False)
    core, adapters = loader.load("tiercache"), loader.load("tiercache_adapters")
    return [core, core["decoders"], *(module for _, module in sorted(adapters.modules.items()) if module.exports)]


def parameters(item: griffe.Object) -> list[griffe.Parameter]:
    """Return what a caller passes to a function, a method or a class."""
    return [parameter for parameter in item.parameters if parameter.name != "self"]


def _signature(name: str, item: griffe.Object) -> str:
    words: list[str] = []
    for parameter in parameters(item):
        stars = {griffe.ParameterKind.var_positional: "*", griffe.ParameterKind.var_keyword: "**"}.get(parameter.kind)
        if parameter.kind is griffe.ParameterKind.keyword_only and not any(word[0] == "*" for word in words):
            words.append("*")
        default = "" if stars or parameter.default is None else f"={parameter.default}".replace("'", '"')
        words.append(f"{stars or ''}{parameter.name}{default}")
    text = ", ".join(words)
    if len(name) + len(text) > _WIDTH:
        text = "\n" + textwrap.indent(textwrap.fill(text, _WIDTH), "    ") + "\n"
    return f"{name}({text})"


def _anchor(path: str) -> str:
    return path.replace(".", "").lower()


def _prose(item: griffe.Object) -> str:
    """Return a docstring as Markdown, with its arguments as a table, and links for the pages and classes it names."""
    if item.docstring is None:
        raise ValueError(f"{item.path} is public, and has no docstring: write one in {item.filepath}")
    text, _, arguments = item.docstring.value.partition("\n\nArgs:\n")
    if arguments:
        text += "\n\n| argument | meaning |\n|---|---|"
        for entry in re.split(r"\n(?=\S)", textwrap.dedent(arguments)):
            names, meaning = " ".join(entry.split()).split(": ", 1)
            text += "\n| " + re.sub(r"\w+", r"`\g<0>`", names) + f" | {meaning} |"
    text = re.sub(r"docs/(\w+\.md)", r"[\1](\1)", text)
    return re.sub(r"`(tiercache_adapters\.\w+\.\w+)`", lambda name: f"[{name[0]}](#{_anchor(name[1])})", text)


def _entry(path: str, item: griffe.Object) -> Iterator[str]:
    yield f"### {path}"
    if path not in _NOT_CONSTRUCTED and (item.is_function or parameters(item)):
        yield f"```text\n{_signature(item.name, item)}\n```"
    yield _prose(item)
    for name in _MEMBERS.get(path, ()):
        member = item.all_members[name]
        yield f"**`{' '.join(_signature(name, member).split()) if member.is_function else name}`**"
        yield _prose(member)


def _section(module: griffe.Module) -> Iterator[str]:
    items = {name: module[name] for name in module.exports if not name.startswith("_")}
    errors = {name: item for name, item in items.items() if name.endswith("Error")}
    yield f"## {module.path}"
    yield _prose(module)
    for name in sorted(items.keys() - errors.keys(), key=lambda name: (items[name].is_class, name)):
        yield from _entry(f"{module.path}.{name}", items[name])
    if errors:
        rows = [
            f"| `{name}` | {', '.join(f'`{base}`' for base in error.bases)} | {_prose(error)} |"
            for name, error in errors.items()
        ]
        yield "### Errors"
        yield "\n".join(["| error | is also a | meaning |", "|---|---|---|", *rows])


def page(modules: list[griffe.Module]) -> str:
    """Return the text of the reference."""
    contents = "\n".join(f"- [`{module.path}`](#{_anchor(module.path)})" for module in modules)
    sections = [part for module in modules for part in _section(module)]
    return _INTRODUCTION + "\n" + "\n\n".join([contents, *sections]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(public_modules()))
