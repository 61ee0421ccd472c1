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
ACTIVE_SYNC = "active_sync"  # () the same among those of its lanes that are here
GLOBAL_BARRIER = "global_barrier"  # () a barrier that also orders the workgroup's global accesses

# () Waits for the stream's earlier kernels, and lets the next one be set up. It comes first.
AWAIT_STREAM = "await_stream"

PRIORITY = "priority"  # (level) a hint: of two waves that could run, the higher goes first

# (probe, field, index, value) One field of what a probe reports; see `probes.py`.
PRINT = "print_field"  # does nothing on a GPU
ASSERTION_FAILED = "assertion_failed"  # traps on a GPU

RECIPROCAL = "reciprocal"  # (float32) to about one unit in the last place
# (float32, not negative) the nearest bfloat16, as a float32; of two equally near, the greater
ROUND_TIES_UP = "round_ties_up"
DOT2 = "dot2"  # (pair, pair, float32) the float32 plus the pairs' dot product

UNIFORM = "uniform"  # (int32) a value that all lanes share, moved to a scalar register
SHUFFLE = "shuffle"  # (word, lane) that lane's 32-bit word
SHUFFLE_XOR = "shuffle_xor"  # (word, constant) the word of lane ^ constant
QUAD_BROADCAST = "quad_broadcast"  # (word, constant) the word of lane & ~3 | constant; AMD only
SHUFFLE_ACTIVE = "shuffle_active"  # (word, lane) where some lanes may be elsewhere, and give junk
ANY = "any"  # (bool) whether it holds in any lane

ATOMIC = "atomic"  # (address, contribution, position in `updates.ATOMIC_OPS`) element by element

COPY_ASYNC = "copy_async"  # (shared address, global address, bytes, bool) zeros where false
# (shared address, global address, elements past it, bool) The same for 16 bytes, where the lanes'
# shared addresses are consecutive and their global address is one.
COPY_IN_ORDER = "copy_in_order"
COPY_COMMIT = "copy_commit"  # () closes a group of asynchronous copies
COPY_WAIT = "copy_wait"  # (n) waits until at most n groups are unfinished

# (tensor map's number, shared address, global address, mbarrier, stride, rows, width, missing) A
# whole wave asks TMA for a box, and holds up the mbarrier's phase until it has landed. Sizes are in
# bytes. The last `missing` rows are not read, and become zeros; at least one must be left.
COPY_BOX = "copy_box"
BOX_STRIDE_LIMIT = 1 << 40
HAS_TENSOR_MAPS = "has_tensor_maps"  # () false where the launcher cannot pass any, as TVM's

# mbarriers in shared memory, at which waves arrive and wait without meeting, phase by phase.
MBARRIER_INIT = "mbarrier_init"  # (address, arrivals that complete a phase) by one thread
MBARRIER_INVAL = "mbarrier_inval"  # (address) by one thread
MBARRIER_ARRIVE_COPIES = "mbarrier_arrive_copies"  # (address) once this thread's copies have
MBARRIER_ARRIVE = "mbarrier_arrive"  # (address) arrives now; by one lane, for its wave's reads
MBARRIER_WAIT = "mbarrier_wait"  # (address, parity) waits for the end of a phase of that parity

# Barriers by number, at which only some waves meet. The last argument says what one orders among
# them: 0 nothing, 1 shared memory, 2 global memory too.
NAMED_BARRIER = "named_barrier"  # (number, threads, 0 to 2) waits until so many have arrived
NAMED_ARRIVE = "named_arrive"  # (number, threads) counts towards one, without waiting
# (earlier draws, tasks) By one wave of a resident workgroup: a task that no other has had, or
# `tasks` if none is left. Its first is the workgroup's index.
DRAW_TASK = "draw_task"
AFRESH = "afresh"  # (index) the same value, which LLVM cannot know until this point
SET_REGISTERS = "set_registers"  # (count, count at launch) for each thread of this warpgroup
# (n) On AMD: a barrier that each wave reaches with at most its latest n COPY_IN_ORDER in flight.
COUNTED_BARRIER = "counted_barrier"
# (n) The same between two halves that are a barrier apart, and that swap roles there. For CUDA,
# this and TURN_WAIT stand only in plans, and become numbered barriers.
TURN_PASS, TURN_WAIT = "turn_pass", "turn_wait"

# Products that four waves run together in the background, reading shared memory themselves.
WGMMA_FENCE = "wgmma_fence"  # (accumulator addresses...) hands registers over to products
WGMMA = "wgmma"  # see WGMMA_ARGUMENTS
WGMMA_COMMIT = "wgmma_commit"  # () closes a batch of products
WGMMA_WAIT = "wgmma_wait"  # (n, accumulator addresses...) at most n batches stay unfinished
# (float32 register addresses...) A hint: these are computed before this point, and no later wait
# moves ahead of it.
SCHEDULE_FENCE = "schedule_fence"
ASYNC_PROXY_FENCE = "async_proxy_fence"  # () makes this thread's shared writes visible to products

# The arguments of WGMMA, before one address for each accumulator register. `a` is a vector
# or, like `b`, the address of a corner. Steps are in bytes: `*_rows` between groups of eight rows,
# `*_panels` between panels. `*_width` is a panel's width in bytes, which fixes its swizzle.
WGMMA_ARGUMENTS = (
    *("accumulate", "a", "a_width", "a_rows"),
    *("b", "b_width", "b_rows", "b_panels", "b_transposed"),
)

# Text that release 0.1 lowered still compiles.
FORMER_NAMES = {
    "signal_open": MBARRIER_INIT,
    "signal_close": MBARRIER_INVAL,
    "signal_copies": MBARRIER_ARRIVE_COPIES,
    "signal_reads": MBARRIER_ARRIVE,
    "signal_wait": MBARRIER_WAIT,
    "group_begin": WGMMA_FENCE,
    "group_product": WGMMA,
    "group_commit": WGMMA_COMMIT,
    "group_wait": WGMMA_WAIT,
    "group_publish": ASYNC_PROXY_FENCE,
}
