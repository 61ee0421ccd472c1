"""Cut a failing program down to the statements that make it fail."""

import ast

from tests.generated.oracle import Undefined


def shrink(program, still_fails):
    """Apply every cut that leaves a program with a serial reading for which `still_fails`."""
    program, progress = program.with_body(ast.unparse(ast.parse(program.body))), True
    while progress:
        position, progress = 0, False
        while position < len(bodies := list(_smaller(program.body))):
            candidate = program.with_body(bodies[position])
            if _is_defined(candidate) and still_fails(candidate):
                program, progress = candidate, True
            else:
                position += 1
    return program


def _is_defined(program):
    try:
        return bool(program.expected)
    except (Undefined, KeyError, NameError, SyntaxError, TypeError):  # the cut took a definition
        return False


def _smaller(body):
    tree = ast.parse(body)
    for parent in list(ast.walk(tree)):
        for field, old in list(ast.iter_fields(parent)):
            for new in _cuts(old):
                setattr(parent, field, new)
                yield ast.unparse(tree)
            setattr(parent, field, old)


def _cuts(part):
    match part:
        case list():
            for position, node in enumerate(part):
                if isinstance(node, ast.stmt):
                    options = [[]] + ([node.body] if _may_unwrap(node) else [])
                else:
                    options = [[operand] for operand in _cuts(node)]
                yield from (part[:position] + new + part[position + 1 :] for new in options)
        case ast.BinOp():
            yield from (part.left, part.right)
        case ast.BoolOp():
            yield from part.values
        case ast.Call(func=ast.Attribute(attr="min" | "max" | "if_then_else" | "Select")):
            yield from part.args[-2:]


def _may_unwrap(node):
    if isinstance(node, ast.With):  # but not one whose first line is about the block
        return not ast.unparse(node.body[0]).startswith("T.")
    return isinstance(node, ast.If | ast.For) and "blockIdx" not in ast.unparse(node)
