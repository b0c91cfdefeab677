"""Reads the declaration of an axis."""

import ast
from dataclasses import replace

from ..graph import MAX_BLOCK, Axis, Family, derive, elements, multiplied
from .syntax import MAX_SIZE, Syntax, callee, items

DEFAULT_TYPICAL = 64
MAX_GROUP = 64
MAX_RAGGED = 2**24  # positions are compared in f32
MAX_RANK = 8
MAX_TERMS = 16  # factors of a product, or summands of a size


def read_axis(syntax: Syntax, family: Family, name: str, node: ast.expr) -> Axis | None:
    """Adds the axis to the family. None if the node declares no axis."""
    if callee(node) == "axis":
        axis, kept = _declared(syntax, name, node), family.axes
    elif callee(node) == "cut":
        axis, kept = _cut(syntax, name, node), family.axes
    elif callee(node) == "twin":
        origin = syntax.lookup(syntax.arguments(node, ["axis"])["axis"], Axis).original
        if origin.links or origin.cut:
            syntax.fail(node, f"a {'chain' if origin.links else 'cut'} has no twin")
        axis, kept = replace(origin, name=name, where=syntax.at(node), origin=origin), family.derived
    elif callee(node) == "parts":
        axis, kept = _parts(syntax, name, node), family.derived
    elif callee(node) == "chain":
        axis, kept = _chain(syntax, name, node), family.derived
    elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult) and _starts_with_axis(syntax, node):
        factors = _factors(syntax, node)
        axis, kept = replace(derive(name, syntax.at(node), multiplied(factors)), factors=factors), family.derived
    else:
        return None
    if axis.extent != axis.extent.lower() or name != name.lower():
        syntax.fail(node, "an axis and its size have lower-case names")
    taken = {each for old in family.axes + family.derived for each in (old.name, old.extent)}
    if axis.extent == name or name in taken or (axis.extent in taken and not axis.origin):
        syntax.fail(
            node, 'each axis and each size needs a name of its own, so these two differ too, as in `row = axis("rows")`'
        )
    if len(axis.terms) > MAX_TERMS:
        syntax.fail(node, f"a size may be a sum of {MAX_TERMS} terms")
    if axis.at_most > MAX_SIZE:
        syntax.fail(node, f"this can pass {MAX_SIZE} elements: lower `at_most` of its axes")
    kept.append(axis)
    return axis


def _declared(syntax: Syntax, name: str, node: ast.expr) -> Axis:
    options = ["at_most", "typical", "dynamic", "at_least", "rank", "per_launch", "ragged", "paged", "one_of", "spare"]
    given = syntax.arguments(node, ["extent"], options)

    def number(option: str, default: int, least: int, most: int) -> int:
        return syntax.integer(given[option], least, most) if option in given else default

    group = number("per_launch", 0, 1, MAX_GROUP)
    spare = syntax.axes(items(given["spare"])) if "spare" in given else ()
    if "spare" in given and (given.keys() != {"extent", "spare", "at_most"} or not all(map(_is_counted, spare))):
        syntax.fail(
            node, 'write `axis("size", spare=(a, b), at_most=n)`, of declared axes that are neither cut nor spare'
        )
    dynamic = (
        bool(group or spare) or "ragged" in given or ("dynamic" in given and syntax.literal(given["dynamic"], bool))
    )
    floor, ceiling = int(bool(group or spare) or not dynamic), MAX_SIZE if dynamic else MAX_BLOCK
    listed = items(given["one_of"]) if "one_of" in given else []
    choices = tuple(sorted({syntax.integer(each, 1, MAX_BLOCK) for each in listed}))
    if "one_of" in given and (dynamic or not choices or given.keys() & {"at_most", "at_least"}):
        syntax.fail(given["one_of"], "`one_of` lists the sizes of a static axis, in place of `at_least` and `at_most`")
    at_most = number("at_most", max(choices, default=ceiling), 1, ceiling)
    at_least = number("at_least", min(choices, default=floor), floor, at_most)
    usual = max(choices, default=max(min(DEFAULT_TYPICAL, at_most), at_least))
    typical = number("typical", usual, max(at_least, 1), at_most)
    if choices and typical not in choices:
        syntax.fail(given["typical"], "`typical` is one of the sizes in `one_of`")
    rank = None
    if "rank" in given:
        if len(bounds := items(given["rank"])) != 2 or group or not dynamic:
            syntax.fail(given["rank"], "write `rank=(least, most)`, on a dynamic axis with no `per_launch`")
        least = syntax.integer(bounds[0], 0, MAX_RANK)
        rank = least, syntax.integer(bounds[1], least, MAX_RANK)
    extent = syntax.label(given["extent"])
    axis = Axis(name, extent, dynamic, at_most, typical, syntax.at(node), at_least, rank, group or None)
    ragged, page = (syntax.lookup(given[option], Axis) if option in given else None for option in ("ragged", "paged"))
    if ragged and (not _is_plain(ragged) or not ragged.dynamic or rank or group):
        syntax.fail(given["ragged"], "`ragged` names a plain dynamic axis, and goes with no `rank` or `per_launch`")
    if ragged and at_most > MAX_RAGGED:
        syntax.fail(node, f"declare a ragged axis with at_most={MAX_RAGGED} or less")
    if page and (not _is_plain(page) or page.dynamic or not ragged):
        syntax.fail(given["paged"], "`paged` names a static axis, the rows of a page, and goes with `ragged`")
    return replace(axis, ragged=ragged, page=page, choices=choices, spare=spare)


def _is_counted(axis: Axis) -> bool:
    return axis.terms == ((axis,),) and not (axis.cut or axis.spare)


def _cut(syntax: Syntax, name: str, node: ast.expr) -> Axis:
    given = syntax.arguments(node, ["axis", "rows"])
    whole, rows = (syntax.lookup(given[each], Axis) for each in ("axis", "rows"))
    if not whole.ragged or whole.page or whole.cut or whole.origin or rows.dynamic or not _is_plain(rows):
        syntax.fail(node, "write `cut(a, b)`, of a ragged axis `a` with no pages into pieces of the static axis `b`")
    typical = -(-whole.typical // rows.typical)
    axis = Axis(name, f"{name}s", True, whole.at_most, typical, syntax.at(node), at_least=0)
    return replace(axis, ragged=whole.ragged, cut=(whole, rows))


def _is_plain(axis: Axis) -> bool:
    return axis.terms == ((axis,),) and not (axis.rank or axis.per_launch or axis.ragged or axis.spare)


def _chain(syntax: Syntax, name: str, node: ast.expr) -> Axis:
    assert isinstance(node, ast.Call)
    links = syntax.axes(node.args)
    if (
        node.keywords
        or not links
        or any(link.terms != ((link,),) or link.rank or link.per_launch or link.page or link.cut for link in links)
    ):
        syntax.fail(node, "write `chain(a, b, ...)`, of declared axes with no `rank`, `per_launch` or `paged`")
    return replace(derive(name, syntax.at(node), tuple((link,) for link in links)), dynamic=True, links=links)


def _starts_with_axis(syntax: Syntax, node: ast.expr) -> bool:
    while isinstance(node, ast.BinOp):
        node = node.left
    return isinstance(node, ast.Name) and isinstance(syntax.names.get(node.id), Axis)


def _factors(syntax: Syntax, node: ast.expr) -> tuple[Axis, ...]:
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
        factors = _factors(syntax, node.left) + _factors(syntax, node.right)
    else:
        axis = syntax.lookup(node, Axis)
        factors = axis.factors or (axis,)
    if len(set(factors)) < len(factors):
        syntax.fail(node, "an axis appears twice in this product; give it a `twin`")
    if len(factors) > MAX_TERMS or len(multiplied(factors)) > MAX_TERMS:
        syntax.fail(node, f"a product may have {MAX_TERMS} factors and as many terms")
    if any(factor.rank or factor.per_launch or factor.ragged or factor.links for factor in elements(factors)):
        syntax.fail(node, "a chain, or an axis with `ragged`, `rank` or `per_launch`, cannot be part of another")
    return factors


def _parts(syntax: Syntax, name: str, node: ast.expr) -> Axis:
    assert isinstance(node, ast.Call)
    if node.args or not node.keywords:
        syntax.fail(node, "write `parts(name=axis, ...)`; a part of one element is `name=1`")
    parts = {
        syntax.identifier(given, given.arg or ""): ()
        if ast.unparse(given.value) == "1"
        else _factors(syntax, given.value)
        for given in node.keywords
    }
    if len(parts) < len(node.keywords) or any(a.dynamic or a.parts for factors in parts.values() for a in factors):
        syntax.fail(node, "each part has a name of its own, and static axes that have no parts themselves")
    terms = tuple(term for factors in parts.values() for term in multiplied(factors))
    return replace(derive(name, syntax.at(node), terms), parts=tuple(parts.items()))
