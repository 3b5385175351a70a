// The routes that travel beside a message's rows. Each row has a record of one width:
//
//   1 word     where the row's pairs begin in the pool, counted from this record's share of it
//   K bytes    each route's place in the row's node, or -1; padded to a whole word
//   the rest   a share of the pool
//
// The pool is all the shares end to end. It has a pair of words for each route that has a place:
// its final row and its weight. Most of a token's routes go to other nodes, so a share only needs
// room for the mean. Messages can be put end to end too, since no position is absolute.
#pragma once

#include "../common/layout.cuh"

namespace ep {

static_assert(kMaxRanks <= 128, "a place is a signed byte");

__device__ inline int words_before_share(int top_k) { return 1 + (top_k + 3) / 4; }

struct Records {
  int* words;
  int width;  // in words

  __device__ uint32_t share(int top_k) const { return width - words_before_share(top_k); }
  __device__ int& start(int row) const { return words[int64_t{row} * width]; }
  __device__ int8_t* places(int row) const { return reinterpret_cast<int8_t*>(&start(row) + 1); }

  __device__ int& pool(uint32_t index, int top_k) const {
    return (&start(index / share(top_k)))[words_before_share(top_k) + index % share(top_k)];
  }

  // The pair of a route that has a place.
  __device__ int2 pair(int row, int k, int top_k) const {
    uint32_t index = row * share(top_k) + start(row);
    for (int other = 0; other < k; ++other) index += places(row)[other] < 0 ? 0 : 2;
    return {pool(index, top_k), pool(index + 1, top_k)};
  }
};

}  // namespace ep
