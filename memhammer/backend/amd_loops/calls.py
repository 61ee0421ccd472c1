"""The calls that scheduled loops add to `ir/intrinsics.py`. Only the back end sees them."""

# (base, scalar offset, lane's offset, guard) Offsets count bytes. Zeros where the guard fails.
OFFSET_LOAD = "offset_load"
# (shared address, base, scalar offset, lane's offset, guard) COPY_IN_ORDER, addressed in that way
OFFSET_COPY = "offset_copy"

KEEP_ORDER = "keep_order"  # () LLVM may move no instruction across this
COMPUTED = "computed"  # (value) LLVM must have computed it by now
OPAQUE = "opaque"  # (int32) the same value, of which LLVM knows nothing
OPAQUE_SCALAR = "opaque_scalar"  # (index) likewise, for one that all lanes share
UNLIKELY = "unlikely"  # (bool) the same value, which is seldom true
