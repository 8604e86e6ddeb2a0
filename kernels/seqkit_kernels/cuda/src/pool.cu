// out[s, c] combines x[offsets[s] : offsets[s + 1], c] in row order, or is 0 if there are no such rows.
KERNEL pool(const T* __restrict__ x, const i64* __restrict__ offsets, T* __restrict__ out, i64 count, i64 width) {
  for (i64 result = thread_in_grid(); result < count; result += threads_in_grid()) {
    const i64 segment = result / width, column = result % width;
    i64 start = offsets[segment], stop = offsets[segment + 1];
    if (start < stop && KIND == FIRST) stop = start + 1;
    if (start < stop && KIND == LAST) start = stop - 1;
    Total total = start < stop ? Total(x[start * width + column]) : Total(0);
    for (i64 row = start + 1; row < stop; ++row) total = combine<KIND>(total, Total(x[row * width + column]));
    out[result] = T(total);
  }
}
