// out[id, :] = the sum, in row order, of the rows [count, width] that have this id. Other rows of out are untouched.
// `order` lists the rows by id, stably. The threads of an id's first row do all its adding.
KERNEL scatter_add(const T* __restrict__ rows, const i64* __restrict__ ids, const i64* __restrict__ order,
                   T* __restrict__ out, i64 count, i64 width) {
  for (i64 element = thread_in_grid(); element < count * width; element += threads_in_grid()) {
    const i64 first = element / width, column = element % width, id = ids[order[first]];
    if (first > 0 && ids[order[first - 1]] == id) continue;
    T total = 0;
    for (i64 at = first; at < count && ids[order[at]] == id; ++at) total += rows[order[at] * width + column];
    out[id * width + column] = total;
  }
}
