// Combines each of N values across the lanes that differ in the bits from MASK down to LEAST. While there are several, a
// lane keeps half and hands the others over, which costs N shuffles in all rather than N for each bit. The upper lanes
// end with the later values. The tree is the same for any N, down to which of two equal zeros a maximum keeps.
template <int HOW, int N, int MASK, int LEAST, class E> INLINE void combine_across_lanes(E* values) {
  if constexpr (MASK >= LEAST) {
    const bool upper = thread() & MASK;
    auto with = [&](E ours, E theirs) {
      return HOW != SUM && upper ? combine<HOW>(theirs, ours) : combine<HOW>(ours, theirs);
    };
    if constexpr (N == 1) values[0] = with(values[0], from_lane(values[0], MASK));
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      const E low = values[i], high = values[i + N / 2];
      values[i] = with(upper ? high : low, from_lane(upper ? low : high, MASK));
    }
    combine_across_lanes<HOW, (N + 1) / 2, MASK / 2, LEAST>(values);
  }
}
