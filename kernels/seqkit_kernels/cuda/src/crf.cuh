// The scores of a linear-chain CRF. A thread block takes a sequence, and its threads share out the tags.
// `incoming [rows, tags]` scores the paths into each tag, before its emission: their total, or the best of them.
enum { START, STOP, MOVES };  // rows of the transition matrix

struct Chain {
  const T *emissions, *transitions;
  const double* incoming;
  i64 tags;

  INLINE double reached(i64 row, i64 tag) const { return incoming[row * tags + tag] + emissions[row * tags + tag]; }
  INLINE double ended(i64 row, i64 tag) const { return reached(row, tag) + transitions[STOP * tags + tag]; }
  INLINE double moved(i64 row, i64 source, i64 tag) const {
    return reached(row - 1, source) + transitions[(MOVES + source) * tags + tag];
  }
  INLINE double total(i64 row) const { return log_sum(tags, [&](i64 tag) { return ended(row, tag); }); }
};
