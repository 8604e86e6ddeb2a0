// The softmax, or if LOG its logarithm, down each column of each segment of x [rows, width]. Segments have `length`
// rows each; or if that is 0, they follow `offsets`. `count` is segments * width.
// LANES threads share a column: one, or a warp when width is 1.
KERNEL softmax(const T* __restrict__ x, const i64* __restrict__ offsets, T* __restrict__ out, i64 count, i64 length,
               i64 width) {
  for (i64 column = thread_in_grid() / LANES; column < count; column += threads_in_grid() / LANES) {
    const i64 segment = column / width, start = length ? segment * length : offsets[segment];
    const i64 end = (length ? start + length : offsets[segment + 1]) * width, stride = LANES * width;
    const i64 first = (start + threadIdx.x % LANES) * width + column % width;
    T top = lowest<T>();
    for (i64 at = first; at < end; at += stride) top = op_max(top, x[at]);
    if constexpr (LANES > 1) top = across_warp<MAX>(top);
    const T shift = top == lowest<T>() ? T(0) : top;
    double total = 0;
    for (i64 at = first; at < end; at += stride) total += op_exp(x[at] - shift);
    if constexpr (LANES > 1) total = across_warp<SUM>(total);
    const T correction = LOG ? op_log(T(total)) : T(1) / T(total);
    for (i64 at = first; at < end; at += stride)
      out[at] = LOG ? x[at] - shift - correction : op_exp(x[at] - shift) * correction;
  }
}
