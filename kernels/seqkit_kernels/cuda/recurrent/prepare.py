"""Rewrite a program so that a product is nothing but `left @ weight`, on rows that lie in memory."""

from ...formula import COMBINE, IDENTITY
from ...program import ONE_ROW, Program, Value


def bare_products(program: Program) -> Program:
    """Each addend moves to a map, which joins the sweeps that use the sum and is fetched ahead with their inputs.

    A sum that is only ever seen in pieces, as an LSTM's gates are, is made in those pieces.
    """
    values: list[Value] = []
    moved: dict[int, int] = {}
    in_pieces: dict[int, tuple[int, int]] = {}  # such a sum -> its two terms
    seen_whole = {store.value for store in program.stores}
    seen_whole.update(arg for value in program.values if value.op != "view" for arg in value.args)

    def emit(value: Value) -> int:
        values.append(value)
        return len(values) - 1

    def add(like: Value, *terms: int) -> int:
        return emit(like._replace(op="map", args=terms, detail=COMBINE["sum"]))

    for number, value in enumerate(program.values):
        if value.op == "view" and value.args[0] in in_pieces:
            moved[number] = add(value, *(emit(value._replace(args=(term,))) for term in in_pieces[value.args[0]]))
        elif value.op == "product":
            left, *addend = (moved[arg] for arg in value.args)
            if values[left].op == "view" and value.rows != ONE_ROW:  # which may be one row, repeated
                left = emit(values[left]._replace(op="map", args=(left,), detail=IDENTITY))
            product = emit(value._replace(args=(left,)))
            if addend and number not in seen_whole:
                in_pieces[number] = addend[0], product
            else:
                moved[number] = add(value, addend[0], product) if addend else product
        else:
            moved[number] = emit(value._replace(args=tuple(moved[arg] for arg in value.args)))
    stores = tuple(store._replace(value=moved[store.value]) for store in program.stores)
    return program._replace(values=tuple(values), stores=stores)
