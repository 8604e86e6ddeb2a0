// out [rows, width] = addend + left [rows, depth] @ right [depth, width]
//
// Each result is one chain of fused multiply-adds in depth order, starting from its addend, whatever its tile. If DEEP,
// the chain is emptied into a total after every CHAIN terms, so that its error does not grow with the depth.
// `addend_step` is 0 for a single row; without `has_addend` the addend is not read.
//
// If OUTER, left is stored as [depth, rows], and the depth counts the rows of a batch, of which there may be millions.
// It is then cut into pieces of `piece`, and out is [pieces, rows, width].
//
// A block of 16 x 16 threads takes a square tile, and a thread SCALE x SCALE patches of 4 x 4 results, 64 apart.
// ALIGNED says that the rows of left, right and out all have a multiple of four elements.
constexpr int TILE = 64 * SCALE, DEPTH = 16, OWN = 4 * SCALE, CHAIN = 256;
constexpr int PITCH = TILE + 4, SLAB = DEPTH * PITCH;  // the gap spreads the transposing stores over the banks

// Four neighbours in a row of a matrix with `across` columns, or zeros from row `stop` on and past the row's end.
INLINE Quad<T> four_of(const T* __restrict__ matrix, i64 row, i64 stop, i64 column, i64 across) {
  Quad<T> quad{};
  if (row >= stop) return quad;
  if constexpr (ALIGNED) {
    if (column < across) quad = *(const Quad<T>*)(matrix + row * across + column);
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (column + i < across) quad.at[i] = matrix[row * across + column + i];
  }
  return quad;
}

KERNEL matmul(const T* __restrict__ left, const T* __restrict__ right, const T* __restrict__ addend, i64 has_addend,
              i64 addend_step, T* __restrict__ out, i64 rows, i64 depth, i64 width, i64 piece) {
  const u32 across = (width + TILE - 1) / TILE, tiles = across * ((rows + TILE - 1) / TILE), tile = blockIdx.x % tiles;
  const i64 top = i64(tile / across) * TILE, first = i64(tile % across) * TILE;
  const i64 start = blockIdx.x / tiles * piece, stop = lesser(start + piece, depth);
  // A warp has 4 x 8 patches, laid so that pairs of lanes share their reads of both sides.
  const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
  const int own_row = (warp / 2 * 4 + lane / 16 * 2 + lane % 2) * 4, own_column = (warp % 2 * 8 + lane / 2 % 8) * 4;
  const bool has_results = top + own_row < rows && first + own_column < width;

  Quad<T> sums[OWN][SCALE] = {}, totals[DEEP ? OWN : 1][SCALE] = {};
  auto for_each_quad = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < OWN; ++i)
#pragma unroll
      for (int patch = 0; patch < SCALE; ++patch)
        visit(i, patch, top + own_row + i / 4 * 64 + i % 4, first + own_column + patch * 64);
  };
  auto carry_all = [&] {
    for_each_quad([&](int i, int patch, i64, i64) {
#pragma unroll
      for (int j = 0; j < 4; ++j) carry(totals[DEEP ? i : 0][patch].at[j], sums[i][patch].at[j]);
    });
  };
  if (!OUTER && has_addend)
    for_each_quad([&](int i, int patch, i64 row, i64 column) {
      if (row < rows) sums[i][patch] = four_of(addend + row * addend_step, 0, 1, column, width);
    });

  // The next slab travels from global memory to registers while the present one is multiplied.
  Quad<T> next_left[SCALE], next_right[SCALE];
  auto fetch = [&](i64 k) {
#pragma unroll
    for (int i = 0; i < SCALE; ++i) {
      const int at = (i * THREADS + threadIdx.x) * 4;
      next_left[i] = OUTER ? four_of(left, k + at / TILE, stop, top + at % TILE, rows)
                           : four_of(left, top + at / DEPTH, rows, k + at % DEPTH, depth);
      next_right[i] = four_of(right, k + at / TILE, stop, first + at % TILE, width);
    }
  };
  fetch(start);
  int half = 0;  // of shared memory; they take turns, which saves a barrier
  for (i64 k = start; k < stop; k += DEPTH, half ^= 1) {
    T *const lefts = shared_at<T>(0) + half * 2 * SLAB, *const rights = lefts + SLAB;  // each [DEPTH][PITCH]
#pragma unroll
    for (int i = 0; i < SCALE; ++i) {
      const int at = (i * THREADS + threadIdx.x) * 4;
      *(Quad<T>*)(rights + at / TILE * PITCH + at % TILE) = next_right[i];
      if constexpr (OUTER) {
        *(Quad<T>*)(lefts + at / TILE * PITCH + at % TILE) = next_left[i];
      } else {
#pragma unroll
        for (int j = 0; j < 4; ++j) lefts[(at % DEPTH + j) * PITCH + at / DEPTH] = next_left[i].at[j];
      }
    }
    __syncthreads();
    fetch(k + DEPTH);
    if (!has_results) continue;
#pragma unroll
    for (int step = 0; step < DEPTH; ++step) {
      Quad<T> x[SCALE], y[SCALE];
#pragma unroll
      for (int patch = 0; patch < SCALE; ++patch) {
        x[patch] = *(const Quad<T>*)(lefts + step * PITCH + patch * 64 + own_row);
        y[patch] = *(const Quad<T>*)(rights + step * PITCH + patch * 64 + own_column);
      }
      for_each_quad([&](int i, int patch, i64, i64) {
#pragma unroll
        for (int j = 0; j < 4; ++j) sums[i][patch].at[j] = fma(x[i / 4].at[i % 4], y[patch].at[j], sums[i][patch].at[j]);
      });
    }
    if (DEEP && (k + DEPTH) % CHAIN == 0) carry_all();
  }
  if constexpr (DEEP) carry_all();

  for_each_quad([&](int i, int patch, i64 row, i64 column) {
    if (row >= rows || column >= width) return;
    const Quad<T>& results = DEEP ? totals[DEEP ? i : 0][patch] : sums[i][patch];
    T* const to = out + (blockIdx.x / tiles * rows + row) * width + column;
    if constexpr (ALIGNED) {
      *(Quad<T>*)to = results;
    } else {
#pragma unroll
      for (int j = 0; j < 4; ++j)
        if (column + j < width) to[j] = results.at[j];
    }
  });
}
