// Fills `incoming`, and `losses` with one number per block.
KERNEL crf_loss(const T* __restrict__ emissions, const T* __restrict__ transitions, const i64* __restrict__ labels,
                const i64* __restrict__ offsets, i64 tags, double* incoming, T* __restrict__ losses) {
  const Chain chain{emissions, transitions, incoming, tags};
  const i64 start = offsets[blockIdx.x], stop = offsets[blockIdx.x + 1];
  for (i64 row = start; row < stop; ++row) {
    for (i64 tag = threadIdx.x; tag < tags; tag += THREADS)
      incoming[row * tags + tag] = row == start ? transitions[START * tags + tag]
                                                : log_sum(tags, [&](i64 source) { return chain.moved(row, source, tag); });
    __syncthreads();
  }
  if (threadIdx.x > 0) return;
  double score = 0;
  for (i64 row = start; row < stop; ++row) {
    score += transitions[(row == start ? START : MOVES + labels[row - 1]) * tags + labels[row]];
    score += emissions[row * tags + labels[row]];
  }
  losses[blockIdx.x] = start < stop ? T(chain.total(stop - 1) - (score + transitions[STOP * tags + labels[stop - 1]])) : 0;
}
