// out[e, p, i, j] = the sum of a[e, i, t] * b[e, t, j] over the terms t of piece p; `count` is the size of out.
// The matrices of a [batch, m, k] and b [batch, k, n] have any strides. LANES threads share each result: one, or a warp
// where the terms of both sides are adjacent. A thread adds chains of CHAIN terms, and then those.
KERNEL batched(const T* __restrict__ a, const T* __restrict__ b, T* __restrict__ out, i64 count, i64 m, i64 k, i64 n,
               i64 a_by_row, i64 a_by_term, i64 b_by_term, i64 b_by_column) {
  constexpr int CHAIN = 128;
  const i64 pieces = (k + PIECE - 1) / PIECE;
  const int lane = threadIdx.x % LANES;
  for (i64 result = thread_in_grid() / LANES; result < count; result += threads_in_grid() / LANES) {
    const i64 matrix = result / (m * n), entry = matrix / pieces;
    const i64 start = matrix % pieces * PIECE, stop = lesser(start + PIECE, k);
    const T* left = a + entry * m * k + result / n % m * a_by_row;
    const T* right = b + entry * k * n + result % n * b_by_column;
    T total = 0;
    for (i64 first = start; first < stop; first += CHAIN * LANES) {
      const i64 last = lesser(first + CHAIN * LANES, stop);
      T sum = 0;
#pragma unroll 4
      for (i64 t = first + lane; t < last; t += LANES) sum = fma(left[t * a_by_term], right[t * b_by_term], sum);
      total += sum;
    }
    if constexpr (LANES > 1) total = across_warp<SUM>(total);
    if (lane == 0) out[result] = total;
  }
}
