// out [rows, width] = addend + x [rows, depth] @ weight [depth, width]
//
// Each result is one chain of fused multiply-adds in depth order, starting from its addend, whatever its tile: the
// same order as on the CPU. `addend_step` is 0 for a single row; without `has_addend` the addend is not read.
//
// A block of 16 x 16 threads takes a square tile, and a thread SCALE x SCALE patches of 4 x 4 results, 64 apart.
constexpr int TILE = 64 * SCALE, DEPTH = 16, OWN = 4 * SCALE, LOADS = TILE * DEPTH / THREADS;
constexpr int LEFT_PITCH = TILE + 4;  // spreads the transposing stores over the banks

KERNEL matmul(const T* __restrict__ x, const T* __restrict__ weight, const T* __restrict__ addend, i64 has_addend,
              i64 addend_step, T* __restrict__ out, i64 rows, i64 depth, i64 width) {
  T* const lefts = shared_at<T>(0);  // [DEPTH][LEFT_PITCH]
  T* const rights = lefts + DEPTH * LEFT_PITCH;  // [DEPTH][TILE]
  const i64 across = (width + TILE - 1) / TILE, top = blockIdx.x / across * TILE, first = blockIdx.x % across * TILE;
  const int own_row = threadIdx.x / 16 * 4, own_column = threadIdx.x % 16 * 4;
  const bool has_results = top + own_row < rows && first + own_column < width;

  T sums[OWN][OWN] = {};
  auto for_each_result = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < OWN; ++i)
#pragma unroll
      for (int j = 0; j < OWN; ++j) {
        const i64 row = top + own_row + i / 4 * 64 + i % 4, column = first + own_column + j / 4 * 64 + j % 4;
        if (row < rows && column < width) visit(sums[i][j], row, column);
      }
  };
  if (has_addend) for_each_result([&](T& sum, i64 row, i64 column) { sum = addend[row * addend_step + column]; });

  // The next slab travels from global memory to registers while the present one is multiplied.
  T next_left[LOADS], next_right[LOADS];
  auto fetch = [&](i64 k) {
#pragma unroll
    for (int i = 0; i < LOADS; ++i) {
      const int at = i * THREADS + threadIdx.x;
      const i64 row = top + at / DEPTH, left_k = k + at % DEPTH, right_k = k + at / TILE, column = first + at % TILE;
      next_left[i] = row < rows && left_k < depth ? x[row * depth + left_k] : T(0);
      next_right[i] = column < width && right_k < depth ? weight[right_k * width + column] : T(0);
    }
  };
  fetch(0);
  for (i64 k = 0; k < depth; k += DEPTH) {
#pragma unroll
    for (int i = 0; i < LOADS; ++i) {
      const int at = i * THREADS + threadIdx.x;
      lefts[at % DEPTH * LEFT_PITCH + at / DEPTH] = next_left[i];
      rights[at] = next_right[i];
    }
    __syncthreads();
    fetch(k + DEPTH);
    if (has_results) {
#pragma unroll
      for (int step = 0; step < DEPTH; ++step) {
        Quad<T> left[SCALE], right[SCALE];
#pragma unroll
        for (int patch = 0; patch < SCALE; ++patch) {
          left[patch] = *(const Quad<T>*)(lefts + step * LEFT_PITCH + patch * 64 + own_row);
          right[patch] = *(const Quad<T>*)(rights + step * TILE + patch * 64 + own_column);
        }
#pragma unroll
        for (int i = 0; i < OWN; ++i)
#pragma unroll
          for (int j = 0; j < OWN; ++j) sums[i][j] = fma(left[i / 4].at[i % 4], right[j / 4].at[j % 4], sums[i][j]);
      }
    }
    __syncthreads();
  }
  for_each_result([&](T& sum, i64 row, i64 column) { out[row * width + column] = sum; });
}
