"""The matrix products of a training step, blocked for registers.

A matrix is a pointer and the stride between its rows. Rows are padded with zeros to whole vectors.
A block that hangs over an edge repeats the last row or column, which saves a loop for remainders.
"""

import numpy as np

from fl_dp.engines.cpu.simd import (
    WIDTH,
    Pointer,
    Vector,
    at,
    fma,
    inlined,
    load,
    splat,
    store,
    store_totals,
    total,
    where_nonzero,
)

Matrix = tuple[Pointer, int]


@inlined
def _put(row: Pointer, j0: int, j1: int, x0: Vector, x1: Vector, add: bool) -> None:
    """Store two vectors at offsets `j0` and `j1` of a row, or add them to what is there."""
    if add:
        x0, x1 = x0 + load(row, j0), x1 + load(row, j1)
    store(row, j0, x0)
    store(row, j1, x1)


@inlined
def product(
    out: Matrix, left: tuple[Pointer, int, int], right: Matrix, shape: tuple, add: bool
) -> None:
    """Set `out` to left · right, or with `add` add that to it. `shape` is (rows, depth, columns).

    `left` has a stride for each of its axes, so it may be a transposed matrix.
    """
    (c, c_stride), (a, a_stride, a_step), (b, b_stride) = out, left, right
    rows, depth, columns = shape
    for i in range(0, rows, 4):
        a0, a1 = at(a, i * a_stride), at(a, min(i + 1, rows - 1) * a_stride)
        a2, a3 = at(a, min(i + 2, rows - 1) * a_stride), at(a, min(i + 3, rows - 1) * a_stride)
        for j0 in range(0, columns, 2 * WIDTH):
            j1 = j0 + WIDTH if j0 + WIDTH < columns else j0
            s00 = s01 = s10 = s11 = s20 = s21 = s30 = s31 = splat(0.0)
            for k in range(depth):
                b0, b1 = load(b, k * b_stride + j0), load(b, k * b_stride + j1)
                x0, x1 = splat(a0[k * a_step]), splat(a1[k * a_step])
                s00, s01 = fma(x0, b0, s00), fma(x0, b1, s01)
                s10, s11 = fma(x1, b0, s10), fma(x1, b1, s11)
                x2, x3 = splat(a2[k * a_step]), splat(a3[k * a_step])
                s20, s21 = fma(x2, b0, s20), fma(x2, b1, s21)
                s30, s31 = fma(x3, b0, s30), fma(x3, b1, s31)
            _put(at(c, i * c_stride), j0, j1, s00, s01, add)
            if i + 1 < rows:
                _put(at(c, (i + 1) * c_stride), j0, j1, s10, s11, add)
            if i + 2 < rows:
                _put(at(c, (i + 2) * c_stride), j0, j1, s20, s21, add)
            if i + 3 < rows:
                _put(at(c, (i + 3) * c_stride), j0, j1, s30, s31, add)


@inlined
def dots(out: Matrix, left: Matrix, right: Matrix, shape: tuple) -> None:
    """Set `out` to left · rightᵀ. Vectors run along the depth, so few columns waste nothing."""
    (c, c_stride), (a, a_stride), (b, b_stride) = out, left, right
    rows, depth, columns = shape
    for j in range(0, columns, 4):
        b0, b1 = at(b, j * b_stride), at(b, min(j + 1, columns - 1) * b_stride)
        b2 = at(b, min(j + 2, columns - 1) * b_stride)
        b3 = at(b, min(j + 3, columns - 1) * b_stride)
        for i0 in range(0, rows, 2):
            i1 = min(i0 + 1, rows - 1)
            s00 = s01 = s02 = s03 = s10 = s11 = s12 = s13 = splat(0.0)
            for k in range(0, depth, WIDTH):
                x0, x1 = load(a, i0 * a_stride + k), load(a, i1 * a_stride + k)
                w0, w1, w2, w3 = load(b0, k), load(b1, k), load(b2, k), load(b3, k)
                s00, s01 = fma(x0, w0, s00), fma(x0, w1, s01)
                s02, s03 = fma(x0, w2, s02), fma(x0, w3, s03)
                s10, s11 = fma(x1, w0, s10), fma(x1, w1, s11)
                s12, s13 = fma(x1, w2, s12), fma(x1, w3, s13)
            store_totals(at(c, i0 * c_stride + j), s00, s01, s02, s03)
            store_totals(at(c, i1 * c_stride + j), s10, s11, s12, s13)


@inlined
def _four_vectors(j: int, columns: int) -> tuple:
    """Return the offsets of four vectors from `j` on. Beyond a row's end, its last is repeated."""
    last = (columns - 1) // WIDTH * WIDTH
    return j, min(j + WIDTH, last), min(j + 2 * WIDTH, last), min(j + 3 * WIDTH, last)


@inlined
def sparse_product(
    out: Matrix, left: Matrix, places: np.ndarray, right: Matrix, shape: tuple
) -> None:
    """Set `out` to left · right, where left[i, k] stands in column places[i, k]."""
    (c, c_stride), (a, a_stride), (b, b_stride) = out, left, right
    rows, depth, columns = shape
    for j in range(0, columns, 4 * WIDTH):
        j0, j1, j2, j3 = _four_vectors(j, columns)
        for i in range(rows):
            s0 = s1 = s2 = s3 = splat(0.0)
            for k in range(depth):
                x, row = splat(a[i * a_stride + k]), at(b, places[i, k] * b_stride)
                s0, s1 = fma(x, load(row, j0), s0), fma(x, load(row, j1), s1)
                s2, s3 = fma(x, load(row, j2), s2), fma(x, load(row, j3), s3)
            _put(at(c, i * c_stride), j0, j1, s0, s1, False)
            _put(at(c, i * c_stride), j2, j3, s2, s3, False)


@inlined
def sparse_scatter(
    out: Matrix, left: Matrix, places: np.ndarray, right: Matrix, shape: tuple
) -> None:
    """Add leftᵀ · right to `out`, with `left` as in `sparse_product`."""
    (c, c_stride), (a, a_stride), (b, b_stride) = out, left, right
    rows, depth, columns = shape
    for j in range(0, columns, 4 * WIDTH):
        j0, j1, j2, j3 = _four_vectors(j, columns)
        for i in range(rows):
            source = at(b, i * b_stride)
            d0, d1, d2, d3 = load(source, j0), load(source, j1), load(source, j2), load(source, j3)
            for k in range(depth):
                x, row = splat(a[i * a_stride + k]), at(c, places[i, k] * c_stride)
                s0, s1 = fma(x, d0, load(row, j0)), fma(x, d1, load(row, j1))
                s2, s3 = fma(x, d2, load(row, j2)), fma(x, d3, load(row, j3))
                _put(row, j0, j1, s0, s1, False)
                _put(row, j2, j3, s2, s3, False)


@inlined
def sparse_dots(out: Matrix, left: Matrix, places: np.ndarray, right: Matrix, shape: tuple) -> None:
    """Set `out` to left · rightᵀ, with `left` as in `sparse_product`."""
    (c, c_stride), (a, a_stride), (b, b_stride) = out, left, right
    rows, depth, columns = shape
    for i in range(rows):
        for j in range(columns):
            dot = np.float32(0)
            for k in range(depth):
                dot += a[i * a_stride + k] * b[j * b_stride + places[i, k]]
            c[i * c_stride + j] = dot


@inlined
def sparse_scatter_transposed(
    out: Matrix, left: Matrix, places: np.ndarray, right: Matrix, shape: tuple
) -> None:
    """Add rightᵀ · left to `out`, with `left` as in `sparse_product`."""
    (c, c_stride), (a, a_stride), (b, b_stride) = out, left, right
    rows, depth, columns = shape
    for i in range(rows):
        for j in range(columns):
            for k in range(depth):
                c[j * c_stride + places[i, k]] += a[i * a_stride + k] * b[i * b_stride + j]


@inlined
def squared_norm(row: Pointer, size: int) -> np.float32:
    """Return the sum of the squares of a row's first `size` numbers, and of their padding."""
    squares = splat(0.0)
    for j in range(0, size, WIDTH):
        squares = fma(load(row, j), load(row, j), squares)
    return total(squares)


@inlined
def squared_norms(out: Pointer, matrix: Matrix, rows: int, columns: int) -> None:
    """Write each row's squared norm to `out`, which has room for a multiple of four."""
    a, stride = matrix
    for i in range(0, rows, 4):
        a0, a1 = at(a, i * stride), at(a, min(i + 1, rows - 1) * stride)
        a2, a3 = at(a, min(i + 2, rows - 1) * stride), at(a, min(i + 3, rows - 1) * stride)
        s0 = s1 = s2 = s3 = splat(0.0)
        for j in range(0, columns, WIDTH):
            x0, x1, x2, x3 = load(a0, j), load(a1, j), load(a2, j), load(a3, j)
            s0, s1, s2, s3 = fma(x0, x0, s0), fma(x1, x1, s1), fma(x2, x2, s2), fma(x3, x3, s3)
        store_totals(at(out, i), s0, s1, s2, s3)


@inlined
def scale_rows(matrix: Matrix, factors: Pointer, rows: int, columns: int) -> None:
    """Multiply each row by its factor. A factor of zero gives zeros, even for a row of NaN."""
    a, stride = matrix
    for j in range(0, columns, WIDTH):
        for i in range(rows):
            factor, place = splat(factors[i]), i * stride + j
            store(a, place, where_nonzero(factor, factor * load(a, place)))


@inlined
def clear_rows(matrix: Matrix, factors: Pointer, rows: int, columns: int) -> None:
    """Set each row whose factor is zero to zeros. The others are written back as they are."""
    a, stride = matrix
    for j in range(0, columns, WIDTH):
        for i in range(rows):
            place = i * stride + j
            store(a, place, where_nonzero(splat(factors[i]), load(a, place)))
