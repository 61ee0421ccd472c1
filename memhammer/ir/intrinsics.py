"""The calls that per-thread TensorIR may make. The back ends and the simulator implement each.

Matrix instructions and collective loads are called by their names in `memhammer.arch`.
"""

# TVM's own spelling is kept for these: T.exp2(x), T.sqrt(x), ...
MATH = (
    *("exp2", "log2", "sqrt", "rsqrt", "sin", "cos", "fabs", "fma"),
    *("floor", "ceil", "trunc", "nearbyint", "popcount", "clz"),
)

BARRIER = "barrier"  # () all waves meet; orders shared memory. T.tvm_storage_sync("shared")
WAVE_SYNC = "wave_sync"  # () orders memory among one wave's lanes. T.tvm_storage_sync("warp")
GLOBAL_BARRIER = "global_barrier"  # () a barrier that also orders the workgroup's global accesses

# () Waits for the stream's earlier kernels, and lets the next one be set up. It comes first.
AWAIT_STREAM = "await_stream"

PRIORITY = "priority"  # (level) a hint: of two waves that could run, the higher goes first

# (probe, field, index, value) One field of what a probe reports; see `probes.py`.
PRINT = "print_field"  # does nothing on a GPU
ASSERTION_FAILED = "assertion_failed"  # traps on a GPU

RECIPROCAL = "reciprocal"  # (float32) to about one unit in the last place
DOT2 = "dot2"  # (pair, pair, float32) the float32 plus the pairs' dot product

UNIFORM = "uniform"  # (int32) a value that all lanes share, moved to a scalar register
SHUFFLE = "shuffle"  # (word, lane) that lane's 32-bit word
SHUFFLE_XOR = "shuffle_xor"  # (word, constant) the word of lane ^ constant
ANY = "any"  # (bool) whether it holds in any lane

COPY_ASYNC = "copy_async"  # (shared address, global address, bytes, bool) zeros where false
# (shared address, global address, elements past it, bool) The same for 16 bytes, where the lanes'
# shared addresses are consecutive and their global address is one.
COPY_IN_ORDER = "copy_in_order"
COPY_COMMIT = "copy_commit"  # () closes a group of asynchronous copies
COPY_WAIT = "copy_wait"  # (n) waits until at most n groups are unfinished

# Signals in shared memory, which waves raise and await without meeting. Each goes through rounds.
SIGNAL_OPEN = "signal_open"  # (address, arrivals that complete a round) by one thread
SIGNAL_CLOSE = "signal_close"  # (address) by one thread
SIGNAL_COPIES = "signal_copies"  # (address) arrives once this thread's copies so far have
SIGNAL_READS = "signal_reads"  # (address) arrives now; by one lane, for its wave's reads
SIGNAL_WAIT = "signal_wait"  # (address, parity) waits for the end of a round of that parity

# Products that four waves run together in the background, reading shared memory themselves.
GROUP_BEGIN = "group_begin"  # (accumulator addresses...) hands registers over to products
GROUP_PRODUCT = "group_product"  # see GROUP_ARGUMENTS
GROUP_COMMIT = "group_commit"  # () closes a batch of products
GROUP_WAIT = "group_wait"  # (n, accumulator addresses...) at most n batches stay unfinished
GROUP_PUBLISH = "group_publish"  # () makes this thread's shared writes visible to products

# The arguments of GROUP_PRODUCT, before one address for each accumulator register. `a` is a vector
# or, like `b`, the address of a corner. Steps are in bytes: `*_rows` between groups of eight rows,
# `*_panels` between panels. `*_width` is a panel's width in bytes, which fixes its swizzle.
GROUP_ARGUMENTS = (
    *("accumulate", "a", "a_width", "a_rows"),
    *("b", "b_width", "b_rows", "b_panels", "b_transposed"),
)
