// out [rows]: each sequence's best tags, the lower one among equals. `incoming` and `sources` are scratch.
struct Best {
  double score;
  i64 tag;
};

template <class Score> INLINE Best best_of(i64 tags, Score score) {
  Best best{never(), 0};
  for (i64 tag = 0; tag < tags; ++tag)
    if (const double each = score(tag); each > best.score) best = {each, tag};
  return best;
}

KERNEL viterbi(const T* __restrict__ emissions, const T* __restrict__ transitions, const i64* __restrict__ offsets,
               i64 tags, double* incoming, i64* sources, i64* __restrict__ out) {
  const Chain chain{emissions, transitions, incoming, tags};
  const i64 start = offsets[blockIdx.x], last = offsets[blockIdx.x + 1] - 1;
  for (i64 row = start; row <= last; ++row) {
    for (i64 tag = threadIdx.x; tag < tags; tag += THREADS) {
      const Best best = row == start ? Best{transitions[START * tags + tag], 0}
                                     : best_of(tags, [&](i64 source) { return chain.moved(row, source, tag); });
      incoming[row * tags + tag] = best.score, sources[row * tags + tag] = best.tag;
    }
    __syncthreads();
  }
  if (threadIdx.x > 0 || last < start) return;
  i64 tag = best_of(tags, [&](i64 each) { return chain.ended(last, each); }).tag;
  for (i64 row = last; row >= start; --row) out[row] = tag, tag = sources[row * tags + tag];
}
