"""The steps on whole tiles that the backward programs are made of."""

from tvm.script import tirx as T


@T.inline
def load(tile, element, first_row):
    with T.sblock("load"):
        T.sblock_attr({"auto_copy": 1})
        for i, d in T.grid(*tile.shape):
            tile[i, d] = element(first_row + i, d)


@T.inline
def clear(tile):
    for i, j in T.grid(*tile.shape):
        tile[i, j] = T.float32(0)


@T.inline
def multiply_rows(result, A, first_row, B):
    # result = A[first_row:] @ B^T
    clear(result)
    for i, j, d in T.grid(*result.shape, B.shape[1]):
        result[i, j] += T.float32(A[first_row + i, d]) * T.float32(B[j, d])


@T.inline
def score(S, function, needs_mask):
    # S = function(S, masked), which is cheaper where the mask is known to change nothing.
    if needs_mask:
        for i, j in T.grid(*S.shape):
            S[i, j] = function(S[i, j], i, j, masked=True)
    else:
        for i, j in T.grid(*S.shape):
            S[i, j] = function(S[i, j], i, j, masked=False)


@T.inline
def accumulate(result, A, B, part, keep_subnormals=False):
    # result += A @ B, for one part of B's columns.
    with T.sblock("accumulate"):
        T.sblock_attr({"keep_subnormals": keep_subnormals})
        for i, d, j in T.grid(*result.shape, B.shape[0]):
            result[i, d] += T.float32(A[i, j]) * T.float32(B[j, part * result.shape[1] + d])


@T.inline
def store(target, index, count, tile, part, wave, tiles):
    # target[index(r, d)] = the waves' tiles one below the other, for the first `count` rows.
    ROWS, COLUMNS = T.meta_var(tuple(tile.shape))
    dtype = T.meta_var(target.ty.dtype)
    staged = T.alloc_buffer((tiles.block, COLUMNS), dtype, scope="shared")
    if tiles.shared_output:
        for i, d in T.grid(ROWS, COLUMNS):
            staged[wave * ROWS + i, d] = T.cast(tile[i, d], dtype)
    with T.sblock("store"):
        T.sblock_attr({"auto_copy": 1})
        for i, d in T.grid(ROWS, COLUMNS):
            r, column = T.meta_var((wave * ROWS + i, part * COLUMNS + d))
            if r < count and column < target.ty.shape[-1]:
                result = T.meta_var(staged[r, d] if tiles.shared_output else tile[i, d])
                target[index(r, column)] = T.cast(result, dtype)
