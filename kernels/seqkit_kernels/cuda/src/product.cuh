// The matrix products inside a recurrent loop.
//
// The depth is dealt out to CHAINS chains, four at a time, and each chain is fused multiply-adds in order. A fixed tree
// adds up to 16 chains within a warp, and such slabs are added in order. CHAINS depends on DEPTH alone, so neither the
// path nor the batch changes a bit.

// A block's share of a weight matrix [DEPTH, WIDTH]: MINE of every CYCLE columns.
//
// An item is one chain of four columns, and always falls to the same thread, so loading needs no barrier. Neighbouring
// lanes have neighbouring columns of one chain: they read whole sectors of weights, and share their reads of the left
// side. A term is the chain's next 4 x 4 weights. Of each item's terms the first HELD stay in registers, the next STAGED
// in shared memory, and the rest are read from global memory for each tile of rows.
template <class E, int DEPTH, int WIDTH, int CYCLE, int MINE, int CHAINS, int HELD, int STAGED> struct Weights {
  static constexpr int LANES = lesser(CHAINS, 16), SLABS = CHAINS / LANES, ABREAST = WARP / LANES;
  static constexpr int LOCALS = WIDTH / CYCLE * MINE, ITEMS = (LOCALS / 4 + ABREAST - 1) / ABREAST * SLABS * WARP;
  static constexpr int ROUNDS = (ITEMS + THREADS - 1) / THREADS, TERMS = (DEPTH + 4 * CHAINS - 1) / (4 * CHAINS);

  struct Term {
    Quad<E> rows[4];
  };

  const E* __restrict__ matrix;
  Quad<E>* staged;  // [STAGED][4][ITEMS]
  E* partials;  // [2][warps][TALL][8]: the slabs' sums. Halves take turns, which saves a barrier.
  int half = 0;
  Term held[HELD ? ROUNDS : 1][HELD + !HELD];

  INLINE Weights(const E* source, int staged_at, int partials_at)
      : matrix(source), staged(shared_at<Quad<E>>(staged_at)), partials(shared_at<E>(partials_at)) {
    if constexpr (HELD > 0) {
#pragma unroll
      for (int round = 0; round < ROUNDS; ++round)
#pragma unroll
        for (int term = 0; term < HELD; ++term) held[round][term] = fetch(round * THREADS + thread(), term);
    }
    for (int item = thread(); item < ITEMS; item += THREADS)
      for (int term = 0; term < STAGED; ++term) {
        const Term weights = fetch(item, HELD + term);
#pragma unroll
        for (int k = 0; k < 4; ++k) staged[(4 * term + k) * ITEMS + item] = weights.rows[k];
      }
  }

  INLINE static int chain_of(int item) { return item / WARP % SLABS * LANES + item % WARP / ABREAST; }
  INLINE static int local_of(int item) { return (item / WARP / SLABS * ABREAST + item % ABREAST) * 4; }
  INLINE static int column_of(int local) { return local < LOCALS ? own_column<CYCLE, MINE>(local) : -1; }

  INLINE Term fetch(int item, int term) const {
    const int first = (term * CHAINS + chain_of(item)) * 4, local = local_of(item), column = column_of(local);
    Term weights{};
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      if (column < 0 || (DEPTH % (4 * CHAINS) != 0 && first + k >= DEPTH)) continue;
      const E* source = matrix + i64(first + k) * WIDTH + column;
      if constexpr (CYCLE % 4 == 0) {
        weights.rows[k] = *(const Quad<E>*)source;
      } else {
#pragma unroll
        for (int i = 0; i < 4; ++i) weights.rows[k].at[i] = column_of(local + i) >= 0 ? source[i] : E(0);
      }
    }
    return weights;
  }

  // Elements `first` to `first + 4` of a row, with zeros past its end. INSIDE says that there is no need to look.
  template <bool ALIGNED> INLINE static Quad<E> four_of(const E* row, int first, bool inside) {
    Quad<E> quad{};
    if (ALIGNED && (inside || first + 4 <= DEPTH)) {
      quad = *(const Quad<E>*)(row + first);
    } else if (!ALIGNED || DEPTH % 4 != 0) {
#pragma unroll
      for (int k = 0; k < 4; ++k)
        if (inside || first + k < DEPTH) quad.at[k] = row[first + k];
    }
    return quad;
  }

  // One item's sums for the first `count` of ROWS rows. The others come out as zeros.
  template <int ROWS, int PITCH, bool ALIGNED>
  INLINE void add_up(const Term* own, int item, const E* left, int count, E* sums) const {
    auto include = [&](int term, const Term& weights, bool inside) {
#pragma unroll
      for (int row = 0; row < ROWS; ++row) {
        Quad<E> x{};
        if (row == 0 || row < count) x = four_of<ALIGNED>(left + row * PITCH, (term * CHAINS + chain_of(item)) * 4, inside);
#pragma unroll
        for (int k = 0; k < 4; ++k)
#pragma unroll
          for (int i = 0; i < 4; ++i) sums[4 * row + i] = fma(x.at[k], weights.rows[k].at[i], sums[4 * row + i]);
      }
    };
    constexpr int WHOLE = DEPTH / (4 * CHAINS);  // terms that every chain has all of
    constexpr int AT_ONCE = ROWS == 1 ? 4 : 1;
#pragma unroll
    for (int term = 0; term < HELD; ++term) include(term, own[term], term < WHOLE);
#pragma unroll AT_ONCE
    for (int term = HELD; term < HELD + STAGED; ++term) {
      const Quad<E>* at = staged + 4 * (term - HELD) * ITEMS + item;
      include(term, {{at[0], at[ITEMS], at[2 * ITEMS], at[3 * ITEMS]}}, HELD + STAGED <= WHOLE);
    }
    if constexpr (HELD + STAGED < TERMS) {
      constexpr int UNCUT = 64;  // terms; a longer chain is emptied into a total as it goes, or its error would grow
      static_assert(HELD + STAGED < UNCUT);
      E totals[4 * ROWS] = {};
      Term next = fetch(item, HELD + STAGED);
#pragma unroll 1
      for (int term = HELD + STAGED; term < TERMS; ++term) {
        const Term weights = next;
        if (term + 1 < TERMS) next = fetch(item, term + 1);
        include(term, weights, TERMS == WHOLE);
        if (TERMS > UNCUT && term % UNCUT == UNCUT - 1) {
#pragma unroll
          for (int i = 0; i < 4 * ROWS; ++i) carry(totals[i], sums[i]);
        }
      }
      if constexpr (TERMS > UNCUT) {
#pragma unroll
        for (int i = 0; i < 4 * ROWS; ++i) sums[i] += totals[i];
      }
    }
  }

  template <int ROWS, int PITCH, bool ALIGNED, class Store>
  INLINE void tile(const E* left, i64 first, int count, Store store) {
    constexpr int SUMS = 4 * ROWS, KEPT = (SUMS + LANES - 1) / LANES, AT_ONCE = HELD ? ROUNDS : 1;
    auto put = [&](int row, int local, E sum) {
      const int column = column_of(local);
      if (row < count && column >= 0) store(first + row, local, column, sum);
    };
#pragma unroll AT_ONCE
    for (int round = 0; round < ROUNDS; ++round) {
      const int item = round * THREADS + thread();
      E* const slabs = partials + half * THREADS / WARP * TALL * 8;
      if (ITEMS % THREADS == 0 || item < ITEMS) {
        E sums[SUMS] = {};
        add_up<ROWS, PITCH, ALIGNED>(held[HELD ? round : 0], item, left + first * PITCH, count, sums);
        combine_across_lanes<SUM, SUMS, WARP / 2, ABREAST>(sums);
        // This lane now has KEPT of the sums, or shares one with lanes that leave it alone.
        const int turn = item % WARP / ABREAST * SUMS;
#pragma unroll
        for (int i = 0; i < KEPT; ++i) {
          const int row = (turn / LANES + i) / 4, offset = (turn / LANES + i) % 4;
          if (turn % LANES != 0) continue;
          if constexpr (SLABS == 1) put(row, local_of(item) + offset, sums[i]);
          else slabs[(thread() / WARP * ROWS + row) * 8 + item % ABREAST * 4 + offset] = sums[i];
        }
      }
      if constexpr (SLABS > 1) {
        __syncthreads();
        const int warps = lesser(THREADS, ITEMS - round * THREADS) / WARP;
        for (int i = thread(); i < warps / SLABS * ROWS * 8; i += THREADS) {
          const int warp = i / (ROWS * 8) * SLABS, within = i % (ROWS * 8);
          E sum = slabs[warp * ROWS * 8 + within];
#pragma unroll
          for (int slab = 1; slab < SLABS; ++slab) sum += slabs[(warp + slab) * ROWS * 8 + within];
          put(within / 8, local_of(round * THREADS + warp * WARP) + within % 8, sum);
        }
        half ^= 1;
      }
    }
  }

  // `store(row, local, column, sum)` for `count` rows that lie PITCH apart. A last few take a short tile.
  template <int PITCH, bool ALIGNED, class Count, class Store> INLINE void multiply(const E* left, Count count, Store store) {
    constexpr int SHORT = TALL > 8 ? 4 : 1;
    Count first = 0;
    if constexpr (TALL == 1) {
      for (; first < count; ++first) tile<1, PITCH, ALIGNED>(left, first, 1, store);
    } else {
#pragma unroll 1
      for (; count - first > SHORT; first += TALL)
        tile<TALL, PITCH, ALIGNED>(left, first, lesser(count - first, Count(TALL)), store);
      if (first < count) tile<SHORT, PITCH, ALIGNED>(left, first, count - first, store);
    }
  }

  // The same for rows in a team's exchange, which the block first brings on chip if it has the room.
  template <class Store> INLINE void multiply_exchanged(const E* left, int count, Store store) {
    constexpr int QUADS = (DEPTH + 3) / 4;
    if constexpr (BROUGHT == 0) {
      multiply<4 * QUADS, true>(left, count, store);
    } else {
#pragma unroll 1
      for (int first = 0; first < count; first += BROUGHT) {
        const int rows = lesser(count - first, BROUGHT);
        if (first) __syncthreads();
#pragma unroll 4
        for (int i = thread(); i < rows * QUADS; i += THREADS)
          shared_at<Quad<E>>(BROUGHT_AT)[i] = ((const Quad<E>*)left)[first * QUADS + i];
        __syncthreads();
        multiply<4 * QUADS, true>(shared_at<E>(BROUGHT_AT), rows,
                                  [&](i64 row, int local, int column, E sum) { store(first + row, local, column, sum); });
      }
    }
  }
};
