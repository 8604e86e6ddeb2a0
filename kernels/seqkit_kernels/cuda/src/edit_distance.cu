// out [count]: a thread takes a pair of sequences. `costs`, with an entry for each token of b, holds the distance from
// the tokens of a seen so far to b up to that token.
KERNEL edit_distance(const i64* __restrict__ a, const i64* __restrict__ a_offsets, const i64* __restrict__ b,
                     const i64* __restrict__ b_offsets, i64* __restrict__ costs, i64* __restrict__ out, i64 count) {
  for (i64 pair = thread_in_grid(); pair < count; pair += threads_in_grid()) {
    const i64 first = b_offsets[pair], end = b_offsets[pair + 1];
    i64 left = 0;
    for (i64 j = first; j < end; ++j) costs[j] = ++left;
    for (i64 i = a_offsets[pair]; i < a_offsets[pair + 1]; ++i) {
      i64 diagonal = i - a_offsets[pair];
      left = diagonal + 1;
      for (i64 j = first; j < end; ++j) {
        left = lesser(diagonal + (a[i] != b[j]), lesser(costs[j], left) + 1);
        diagonal = costs[j], costs[j] = left;
      }
    }
    out[pair] = left;
  }
}
