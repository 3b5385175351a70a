// The routes that travel beside a row: K rows, K weights, and K places of one byte each, padded to
// a whole word. A place is -1 unless the route ends in the row's node, and then the rest is unused.
#pragma once

#include "../common/layout.cuh"

namespace ep {

static_assert(kMaxRanks <= 128, "a place is a signed byte");

__host__ __device__ inline int64_t record_words(int64_t top_k) {
  return 2 * top_k + (top_k + 3) / 4;
}

class RouteRecord {
 public:
  __device__ RouteRecord(const int* records, int64_t index, int top_k)
      : words_(const_cast<int*>(records) + index * record_words(top_k)), top_k_(top_k) {}

  __device__ int& row(int k) const { return words_[k]; }
  __device__ float& weight(int k) const { return reinterpret_cast<float*>(words_ + top_k_)[k]; }
  __device__ int8_t& place(int k) const {
    return reinterpret_cast<int8_t*>(words_ + top_k_ + top_k_)[k];
  }

 private:
  int* words_;
  int top_k_;
};

}  // namespace ep
