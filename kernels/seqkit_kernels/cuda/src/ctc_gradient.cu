// Adds to `out`, which has the shape of log_probs and starts as zeros. `rest`, laid out as the lattice is, gets the
// total of all paths after each frame and state. Then a thread adds up each frame's states, in order.
// Scores grow with the length, and their rounding with them, so each frame's probabilities are scaled to add up to 1.
KERNEL ctc_gradient(const T* __restrict__ log_probs, const i64* __restrict__ frames, const i64* __restrict__ labels,
                    const i64* __restrict__ tokens, const i64* __restrict__ cells, i64 classes, i64 blank,
                    const double* __restrict__ lattice, const T* __restrict__ dy, double* rest, T* __restrict__ out) {
  const Lattice at(log_probs, frames, labels, tokens, cells, classes, blank);
  const double total = at.total(lattice);
  if (total == never()) return;
  for (i64 frame = at.frames - 1; frame >= 0; --frame) {
    for (i64 state = threadIdx.x; state < at.states; state += THREADS) {
      const auto after = [&](i64 i) {
        const double skip = i == 2 ? lattice[at.cell(-2, state + 2)] : 0;
        return rest[at.cell(frame + 1, state + i)] + at.log_probs[at.element(frame + 1, state + i)] + skip;
      };
      const i64 moves = lesser(i64(3), at.states - state);
      rest[at.cell(frame, state)] = frame + 1 < at.frames ? log_sum(moves, after) : moves < 3 ? 0 : never();
    }
    __syncthreads();
  }
  T* own = out + frames[blockIdx.x] * classes;
  for (i64 frame = threadIdx.x; frame < at.frames; frame += THREADS) {
    auto through = [&](i64 state) { return exp(lattice[at.cell(frame, state)] + rest[at.cell(frame, state)] - total); };
    double blanks = 0, mass = 0;
    for (i64 state = 0; state < at.states; ++state) mass += through(state);
    for (i64 state = 0; state < at.states; ++state) {
      const double share = -dy[blockIdx.x] * through(state) / mass;
      if (state % 2) own[at.element(frame, state)] += T(share);
      else blanks += share;
    }
    own[at.element(frame, 0)] += T(blanks);
  }
}
