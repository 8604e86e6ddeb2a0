// Each block takes every gridDim-th of `count` sequences, and adds to its own transition gradient in `partials`,
// which start as zeros. `probabilities [rows, tags]` is scratch. Only the thread of a tag adds to that tag's moves.
// Totals grow with the length, and their rounding with them, so each row's probabilities are scaled to add up to 1.
KERNEL crf_gradients(const T* __restrict__ emissions, const T* __restrict__ transitions, const i64* __restrict__ labels,
                     const i64* __restrict__ offsets, i64 tags, const double* __restrict__ incoming,
                     const T* __restrict__ dy, i64 count, double* probabilities, T* __restrict__ d_emissions,
                     double* __restrict__ partials) {
  const Chain chain{emissions, transitions, incoming, tags};
  double* d_transitions = partials + blockIdx.x * (MOVES + tags) * tags;
  for (i64 sequence = blockIdx.x; sequence < count; sequence += gridDim.x) {
    const i64 start = offsets[sequence], last = offsets[sequence + 1] - 1;
    const double total = last < start ? 0 : chain.total(last);
    const bool possible = total != never();  // a sequence with no path gets zero gradient
    const double scale = possible ? double(dy[sequence]) : 0;
    for (i64 row = last; row >= start; --row) {
      for (i64 tag = threadIdx.x; tag < tags; tag += THREADS) {
        double probability = row == last && possible ? exp(chain.ended(row, tag) - total) : 0, mass = 0;
        for (i64 next = 0; row < last && next < tags; ++next) mass += probabilities[(row + 1) * tags + next];
        const double correction = mass != 0 ? 1 / mass : 1;
        for (i64 next = 0; row < last && next < tags; ++next) {
          const i64 at = (row + 1) * tags + next;
          const double part = exp(chain.moved(row + 1, tag, next) - at_least(incoming[at], LOWEST));
          const double both = probabilities[at] * correction * part;
          const bool labelled = tag == labels[row] && next == labels[row + 1];
          d_transitions[(MOVES + tag) * tags + next] += scale * (both - labelled);
          probability += both;
        }
        probabilities[row * tags + tag] = probability;
        const double gradient = scale * (probability - (tag == labels[row]));
        d_emissions[row * tags + tag] = T(gradient);
        if (row == start) d_transitions[START * tags + tag] += gradient;
        if (row == last) d_transitions[STOP * tags + tag] += gradient;
      }
      __syncthreads();
    }
  }
}
