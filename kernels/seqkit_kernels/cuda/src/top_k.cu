// out [rows, k]: the best columns of each row of x [rows, width], for k <= width. A warp takes a row, and in each
// round finds the best entry that ranks after the one before.
struct Entry {
  T value;
  i64 column;  // negative for none
};

// NaN first, then descending, ties by column.
INLINE bool ranks_before(Entry a, Entry b) {
  const bool a_nan = a.value != a.value, b_nan = b.value != b.value;
  if (a_nan != b_nan) return a_nan;
  return a_nan || a.value == b.value ? a.column < b.column : b.value < a.value;
}

INLINE Entry better(Entry a, Entry b) { return b.column < 0 || (a.column >= 0 && ranks_before(a, b)) ? a : b; }

KERNEL top_k(const T* __restrict__ x, i64* __restrict__ out, i64 rows, i64 width, i64 k) {
  const int lane = threadIdx.x % WARP;
  for (i64 row = thread_in_grid() / WARP; row < rows; row += threads_in_grid() / WARP) {
    Entry previous{};
    for (i64 place = 0; place < k; ++place) {
      Entry best{T(0), -1};
      for (i64 column = lane; column < width; column += WARP) {
        const Entry entry{x[row * width + column], column};
        if (place == 0 || ranks_before(previous, entry)) best = better(best, entry);
      }
      for (int mask = WARP / 2; mask; mask /= 2)
        best = better(best, Entry{from_lane(best.value, mask), from_lane(best.column, mask)});
      if (lane == 0) out[row * k + place] = best.column;
      previous = best;
    }
  }
}
