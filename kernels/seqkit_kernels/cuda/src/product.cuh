// The matrix products inside a recurrent loop, for both paths.
//
// A result is `addend + tree(chains)`: chain c holds the terms k = c, c + CHAINS, ... as fused multiply-adds in
// order, and the tree is fixed. CHAINS depends on DEPTH alone, so neither the path nor the batch changes a bit.

// Where one row of a product reads and writes. `addend` may be null.
template <class E> struct Operands {
  const E* left;
  const E* addend;
  E* out;
};

// Adds each of N sums across the lanes that differ in the bits up to MASK. While there are several, a lane keeps half
// and hands the others over, which costs N shuffles in all rather than N for each bit.
template <int N, int MASK, class E> INLINE void add_across_lanes(E* sums) {
  if constexpr (MASK > 0) {
    if constexpr (N == 1) sums[0] += from_lane(sums[0], MASK);
    const bool upper = threadIdx.x & MASK;
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      const E low = sums[i], high = sums[i + N / 2];
      sums[i] = (upper ? high : low) + from_lane(upper ? low : high, MASK);
    }
    add_across_lanes<(N + 1) / 2, MASK / 2>(sums);
  }
}

// A block's share of a weight matrix [DEPTH, WIDTH]: QUADS groups of four columns.
//
// An item is one chain of one quad, and always falls to the same thread, so loading needs no barrier. Of each item's
// terms the first HELD stay in registers (only if a thread has one item), the next STAGED in shared memory, and the
// rest are read from global memory each time.
template <class E, int DEPTH, int WIDTH, int CHAINS, int QUADS, int HELD, int STAGED> struct Weights {
  static constexpr int ITEMS = (QUADS * CHAINS + WARP - 1) / WARP * WARP, TERMS = (DEPTH + CHAINS - 1) / CHAINS;
  static_assert(HELD == 0 || ITEMS <= THREADS, "registers hold the terms of one item");

  const E* __restrict__ matrix;
  Quad<E>* staged;  // [STAGED][ITEMS]
  int first_column;
  Quad<E> held[HELD + !HELD];

  INLINE Weights(const E* source, int shared_offset, int share)
      : matrix(source), staged(shared_at<Quad<E>>(shared_offset)), first_column(share * QUADS * 4) {
#pragma unroll
    for (int term = 0; term < HELD; ++term) held[term] = fetch(threadIdx.x, term);
    for (int item = threadIdx.x; item < ITEMS; item += THREADS)
      for (int term = 0; term < STAGED; ++term) staged[term * ITEMS + item] = fetch(item, HELD + term);
  }

  // WIDTH for an item that only fills up a warp.
  INLINE int column_of(int item) const { return item < QUADS * CHAINS ? first_column + item / CHAINS * 4 : WIDTH; }

  INLINE Quad<E> fetch(int item, int term) const {
    const int k = term * CHAINS + item % CHAINS, column = column_of(item);
    Quad<E> quad{};
    if (k < DEPTH && column < WIDTH) {
      const E* source = matrix + i64(k) * WIDTH + column;
      if constexpr (WIDTH % 4 == 0) {
        quad = *(const Quad<E>*)source;
      } else {
#pragma unroll
        for (int i = 0; i < 4; ++i) quad.at[i] = column + i < WIDTH ? source[i] : E(0);
      }
    }
    return quad;
  }

  // Rows `first` to `first + ROWS` of those below `count`; `operands(row)` says where they are.
  template <int ROWS, class Locate> INLINE void tile(i64 first, i64 count, Locate operands) const {
    constexpr int SUMS = 4 * ROWS, KEPT = (SUMS + CHAINS - 1) / CHAINS;
    const E* lefts[ROWS];
#pragma unroll
    for (int row = 0; row < ROWS; ++row) lefts[row] = operands(lesser(first + row, count - 1)).left;

    for (int item = threadIdx.x; item < ITEMS; item += THREADS) {
      // After the tree, this lane has KEPT of the sums, or shares one with lanes that leave it alone.
      const int chain = item % CHAINS, column = column_of(item), kept = chain * SUMS / CHAINS;
      auto for_each_kept = [&](auto visit) {
#pragma unroll
        for (int i = 0; i < KEPT; ++i) {
          const i64 row = first + (kept + i) / 4;
          const int at = column + (kept + i) % 4;
          if (chain * SUMS % CHAINS == 0 && row < count && at < WIDTH) visit(i, operands(row), at);
        }
      };
      E addends[KEPT] = {}, sums[SUMS] = {};  // addends are loaded first, so that the products hide the wait
      for_each_kept([&](int i, Operands<E> row, int at) { addends[i] = row.addend ? row.addend[at] : E(0); });

      auto include = [&](int term, Quad<E> quad) {
        const int k = term * CHAINS + chain;
        if (DEPTH % CHAINS != 0 && k >= DEPTH) return;
#pragma unroll
        for (int row = 0; row < ROWS; ++row) {
          const E left = lefts[row][k];
#pragma unroll
          for (int i = 0; i < 4; ++i) sums[4 * row + i] = fma(left, quad.at[i], sums[4 * row + i]);
        }
      };
#pragma unroll
      for (int term = 0; term < HELD; ++term) include(term, held[term]);
#pragma unroll 4
      for (int term = 0; term < STAGED; ++term) include(HELD + term, staged[term * ITEMS + item]);
#pragma unroll 4
      for (int term = HELD + STAGED; term < TERMS; ++term) include(term, fetch(item, term));

      add_across_lanes<SUMS, CHAINS / 2>(sums);
      for_each_kept([&](int i, Operands<E> row, int at) { row.out[at] = addends[i] + sums[i]; });
    }
  }

  // All `count` rows, in tiles of TALL; a last row or two take a short one.
  template <int TALL, class Locate> INLINE void multiply(i64 count, Locate operands) const {
    constexpr int SHORT = TALL > 2 ? 2 : 0;
    i64 first = 0;
    for (; count - first > SHORT; first += TALL) tile<TALL>(first, count, operands);
    if constexpr (SHORT > 0)
      if (first < count) tile<SHORT>(first, count, operands);
  }
};
