// What the two time loops share.

// A running sequence at one step. `slot` chooses its scratch memory.
struct Place {
  i64 sequence, row, slot;
};

// `ranked` has three numbers for each sequence that is not empty, longest first: its index, first row and length.
struct Ranked {
  i64 sequence, first, length;

  INLINE Ranked(const i64* __restrict__ ranked, i64 rank)
      : sequence(ranked[3 * rank]), first(ranked[3 * rank + 1]), length(ranked[3 * rank + 2]) {}

  INLINE Place at(i64 step, bool reverse, i64 slot) const {
    return {sequence, reverse ? first + length - 1 - step : first + step, slot};
  }
};

// `id` if it is in range; otherwise 0, and `report` becomes (1, id).
INLINE i64 checked_id(i64 id, i64 bound, i64* report) {
  if (id >= 0 && id < bound) return id;
  atomicExch((u64*)report, 1ULL);
  atomicExch((u64*)report + 1, u64(id));
  return 0;
}

// Element i always falls to the same thread, so a row may be copied out and the next copied in without a barrier.
template <class E> INLINE void copy_row(E* to, const E* from, int width) {
  for (int i = threadIdx.x; i < width; i += THREADS) to[i] = from[i];
}
