// out[id, :] = the sum, in row order, of the rows [count, width] that have this id. Other rows of out are untouched.
// `order` lists the rows by id, stably. The threads of an id's first row add up its whole `chunks` and its other rows.
KERNEL scatter_add(const T* __restrict__ rows, const i64* __restrict__ ids, const i64* __restrict__ order,
                   const Total* __restrict__ chunks, i64 count, i64 width, T* __restrict__ out) {
  for (i64 element = thread_in_grid(); element < count * width; element += threads_in_grid()) {
    const i64 first = element / width, column = element % width, id = ids[order[first]];
    auto has_id = [&](i64 at) { return at < count && ids[order[at]] == id; };
    if (first > 0 && has_id(first - 1)) continue;
    Total total = 0;
    for (i64 at = first; has_id(at);) {
      const bool whole = at % CHUNK == 0 && has_id(at + CHUNK - 1);
      total += whole ? chunks[at / CHUNK * width + column] : Total(rows[order[at] * width + column]);
      at += whole ? CHUNK : 1;
    }
    out[id * width + column] = T(total);
  }
}
