"""Where a wave's finished rows go: to the output, or to the workspace if their tile was cut."""

from tvm.script import tirx as T

from memhammer.kernels._attention.programs.softmax import own_shape


@T.inline
def store_rows(segment, first_row, first_column, row_max, row_sum, acc, staging=None, at=()):
    # A shared tile for `staging` makes the output's stores wider. `at` is as in `softmax.py`.
    args, partials = T.meta_var((segment.args, segment.work.partials))
    ROWS, COLUMNS = T.meta_var(own_shape(acc, at))
    size = T.meta_var(args.config.value_size)
    head = T.meta_var(lambda i: segment.head(0, first_row + i))
    sum_exp = T.meta_var(
        lambda i: args.sum_exp(row_max[(*at, i)], row_sum[(*at, i)], head(i), segment.is_first)
    )

    if not segment.is_only:
        for i in range(ROWS):
            if segment.has_row(first_row + i) and first_column == 0:
                partials[segment.partial_index(0, first_row + i, size)] = sum_exp(i)[0]
                partials[segment.partial_index(0, first_row + i, size + 1)] = sum_exp(i)[1]
    elif args.config.lse:
        for i in range(ROWS):
            if segment.has_row(first_row + i) and first_column == 0:
                args.LSE[segment.index(0, first_row + i)] = sum_exp(i)[0] + T.log(sum_exp(i)[1])
    for i in range(ROWS):  # from here on, about 1 / row_sum
        row_sum[(*at, i)] = args.normalizer(
            row_max[(*at, i)], row_sum[(*at, i)], head(i), segment.is_first
        )
    for i, d in T.grid(ROWS, COLUMNS):
        acc[(*at, i, d)] *= row_sum[(*at, i)]

    if segment.is_only:
        if staging is not None:
            for i, d in T.grid(ROWS, COLUMNS):
                staging[first_row + i, d] = args.output(acc[(*at, i, d)])
        with T.sblock("store_o"):
            T.sblock_attr({"auto_copy": 1})
            for i, d in T.grid(ROWS, COLUMNS):
                r, column = T.meta_var((first_row + i, first_column + d))
                if segment.has_row(r) and column < size:
                    result = T.meta_var(
                        args.output(acc[(*at, i, d)]) if staging is None else staging[r, d]
                    )
                    args.O[segment.index(0, r, column)] = result
    else:
        with T.sblock("store_partial"):
            T.sblock_attr({"auto_copy": 1})
            for i, d in T.grid(ROWS, COLUMNS):
                r, column = T.meta_var((first_row + i, first_column + d))
                if segment.has_row(r) and column < size:
                    partials[segment.partial_index(0, r, column)] = acc[(*at, i, d)]
