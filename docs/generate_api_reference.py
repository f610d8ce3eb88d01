"""Write `docs/reference/api.md` and `docs/reference/api/` from the signatures and docstrings of the public modules.

python docs/generate_api_reference.py

The source is parsed, not imported, so no dependency of scene4d needs to be installed.
"""

import ast
import re
from collections.abc import Iterator
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[1]
INDEX_PATH = REPOSITORY / "docs/reference/api.md"
PAGE_DIRECTORY = REPOSITORY / "docs/reference/api"
# The modules of each section, as glob patterns below `scene4d/` without the `.py`.
SECTIONS = {
    "Foundation4D": "f4d/model f4d/config f4d/prediction f4d/module f4d/checkpoints f4d/heads/extra f4d/monocular "
    "f4d/stages f4d/optimisation experiments/builders",
    "Clips and tracking": "f4d/clips/pipeline f4d/clips/clip f4d/clips/gaussian_scene tracking/tracker",
    "FreeOcc": "freeocc/mapper freeocc/segmenter freeocc/module freeocc/storage freeocc/mapping/scene_map "
    "freeocc/query/__init__ freeocc/projection/projector freeocc/projection/rules",
    "SLAM and semantics": "freeocc/slam/interface freeocc/slam/system freeocc/slam/given freeocc/slam/feed_forward "
    "freeocc/slam/saved freeocc/semantics/interface freeocc/semantics/pooled freeocc/semantics/trident "
    "freeocc/semantics/saved",
    "Datasets": "datamodules/driving/datamodule datamodules/driving/source datamodules/driving/recorded "
    "datamodules/driving/pixels datamodules/driving/*/source datamodules/indoor/recordings "
    "datamodules/indoor/recording_reader datamodules/indoor/datamodule datamodules/indoor/checks/recording_check "
    "datamodules/indoor/benchmarks datamodules/generated/room datamodules/generated/street",
    "Kernels": "kernels/*/api kernels/render/fit kernels/render/fit_settings",
    "Metrics": "metrics/*",
    "Files and sample types": "io/driving io/indoor io/occupancy io/ply io/pose_convention io/submission io/trajectory",
    "Geometry": "geometry/*",
    "Utilities": "utils/errors utils/devices utils/jit",
}
_DOCUMENTED_DUNDERS = {"__call__", "__getitem__", "__iter__", "__matmul__"}
_MAX_SIGNATURE_WIDTH = 116
_INTRODUCTION = """# Python API

The classes and functions that programs are expected to use. [Conventions](conventions.md) defines the units, axes and
pose names. In an annotation such as `Float[Tensor, 'n 3']`, the string is the shape.

`python docs/generate_api_reference.py` generates these pages from the source. Edit the docstrings, not the pages."""


def render_pages() -> dict[Path, str]:
    """Return the Markdown of the index and of each section's page, by path."""
    pages = {}
    index_rows = ["| Page | Modules |", "|---|---|"]
    for title, patterns in SECTIONS.items():
        file_name = f"{title.lower().replace(' ', '-')}.md"
        blocks = [f"# Python API: {title}", "Generated from the source; see the [index](../api.md)."]
        links = []
        for path in _find_modules(patterns):
            if module_blocks := list(_render_module(path)):
                name = _get_module_name(path)
                links.append(f"[`{name.removeprefix('scene4d.')}`](api/{file_name}#{name.replace('.', '')})")
                blocks += module_blocks
        pages[PAGE_DIRECTORY / file_name] = "\n\n".join(blocks) + "\n"
        index_rows.append(f"| [{title}](api/{file_name}) | {', '.join(links)} |")
    return pages | {INDEX_PATH: "\n".join([_INTRODUCTION, "", *index_rows, ""])}


def _find_modules(patterns: str) -> Iterator[Path]:
    for pattern in patterns.split():
        paths = sorted((REPOSITORY / "scene4d").glob(f"{pattern}.py"))
        if not paths:
            raise FileNotFoundError(f"SECTIONS lists {pattern!r}, which matches no module in scene4d/.")
        yield from paths


def _get_module_name(path: Path) -> str:
    return ".".join(path.relative_to(REPOSITORY).with_suffix("").parts).removesuffix(".__init__")


def _render_module(path: Path) -> Iterator[str]:
    """Yield the blocks of one module, or nothing if it defines no public class or function."""
    source = path.read_text(encoding="utf-8")
    module = ast.parse(source)
    definitions = [node for node in module.body if isinstance(node, ast.ClassDef | ast.FunctionDef)]
    definitions = [node for node in definitions if not node.name.startswith("_")]
    if not definitions:
        return
    yield f"## `{_get_module_name(path)}`"
    yield f"[Source](../../../{path.relative_to(REPOSITORY).as_posix()})"
    yield from _render_docstring(module)
    for node in definitions:
        if isinstance(node, ast.ClassDef):
            yield from _render_class(node, source.splitlines())
        else:
            yield f"### `{node.name}`"
            yield _render_code([_format_signature(node, node.name)])
            yield from _render_docstring(node)


def _render_class(node: ast.ClassDef, source_lines: list[str]) -> Iterator[str]:
    methods = [item for item in node.body if isinstance(item, ast.FunctionDef)]
    constructor = next((method for method in methods if method.name == "__init__"), None)
    bases = f"({', '.join(map(ast.unparse, node.bases))})" if node.bases else ""
    lines = [f"class {node.name}{bases}"]
    for field in node.body:
        if isinstance(field, ast.AnnAssign) and not ast.unparse(field.target).startswith("_"):
            line_end = source_lines[field.end_lineno - 1].encode()[field.end_col_offset :].decode()
            comment = "" if re.search(r"# (noqa|type:)", line_end) else line_end.rstrip()
            lines.append(f"    {ast.unparse(field)}{comment}")
    if constructor:
        lines += ["", _format_signature(constructor, node.name)]
    yield f"### `{node.name}`"
    yield _render_code(lines)
    yield from _render_docstring(node)
    if constructor:
        yield from _render_docstring(constructor)
    for method in methods:
        is_public = not method.name.startswith("_") or method.name in _DOCUMENTED_DUNDERS
        is_setter = any(ast.unparse(decorator).endswith(".setter") for decorator in method.decorator_list)
        if is_public and not is_setter:
            yield _render_code([_format_signature(method, f"{node.name}.{method.name}")])
            yield from _render_docstring(method)


def _format_signature(function: ast.FunctionDef, name: str) -> str:
    """Format a call without `self` or `cls`, with one parameter per line if it is long. A property has no call."""
    returns = ast.unparse(function.returns) if function.returns else "Any"
    if any(ast.unparse(decorator).endswith("property") for decorator in function.decorator_list):
        return f"{name}: {returns}"
    parameters = [text for text in _format_parameters(function.args) if text not in ("self", "cls")]
    suffix = "" if function.name == "__init__" else f" -> {returns}"
    signature = f"{name}({', '.join(parameters)}){suffix}"
    if len(signature) <= _MAX_SIGNATURE_WIDTH:
        return signature
    return "\n".join([f"{name}(", *(f"    {text}," for text in parameters), f"){suffix}"])


def _format_parameters(arguments: ast.arguments) -> Iterator[str]:
    def format_parameter(parameter: ast.arg, default: ast.expr | None) -> str:
        return ast.unparse(parameter) + (f" = {ast.unparse(default)}" if default else "")

    positional = [*arguments.posonlyargs, *arguments.args]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    for count, (parameter, default) in enumerate(zip(positional, defaults, strict=True), 1):
        yield format_parameter(parameter, default)
        if count == len(arguments.posonlyargs):
            yield "/"
    if arguments.vararg or arguments.kwonlyargs:
        yield "*" + (ast.unparse(arguments.vararg) if arguments.vararg else "")
    yield from map(format_parameter, arguments.kwonlyargs, arguments.kw_defaults)
    if arguments.kwarg:
        yield "**" + ast.unparse(arguments.kwarg)


def _render_code(lines: list[str]) -> str:
    return "\n".join(["```text", *lines, "```"])


def _render_docstring(node: ast.Module | ast.ClassDef | ast.FunctionDef) -> Iterator[str]:
    """Yield the paragraphs of a Google-style docstring. Sections such as `Args:` become lists."""
    for paragraph in filter(None, (ast.get_docstring(node) or "").split("\n\n")):
        heading, _, body = paragraph.partition("\n")
        if re.fullmatch(r"[A-Z]\w+:", heading) and body.startswith("    "):
            items = re.split(r"\n    (?=\S)", body) if re.match(r" +[*\w]+:", body) else [body]
            lines = [re.sub(r"^([*\w]+):", r"`\1`:", " ".join(item.split())) for item in items]
            yield "\n".join([heading, "", *(f"- {_escape_markdown(line)}" for line in lines)])
        elif heading.startswith("    "):
            yield _render_code(paragraph.splitlines())
        else:
            yield _escape_markdown(paragraph)


def _escape_markdown(text: str) -> str:
    """Escape what Markdown would read as emphasis or as an HTML tag, outside code spans."""
    return re.sub(r"(`[^`]*`)|(\*|<(?=\w))", lambda match: match[1] or f"\\{match[2]}", text)


if __name__ == "__main__":
    PAGE_DIRECTORY.mkdir(exist_ok=True)
    for page_path, page in render_pages().items():
        page_path.write_text(page, encoding="utf-8")
