// The index work around the transfers of DeepEP's Buffers. integrations/deep_ep/routes.py gives
// the same results in PyTorch, and describes a token's words and the tally.
#pragma once

#include <cstdint>

#include "../common/layout.cuh"

namespace ep::deep_ep {

// [rows, K] expert ids, of either width.
struct Ids {
  void* data;
  bool are_int64;
};

// [rows, S] words of four bytes, or none.
struct Scales {
  int* data;
  int64_t row_stride, column_stride;
};

struct Sizes {
  int num_rows;  // of the ids
  int top_k, num_scales, num_words;
  int num_local_experts, num_ranks, rank;
};

struct CountArgs {
  Sizes sizes;
  Ids ids;
  int* counts;    // [R + E]: tokens for each rank, then routes for each expert
  bool* in_rank;  // [T, R]
};

struct PackArgs {
  Sizes sizes;
  Ids ids;
  const float* weights;  // [T, K], or null
  Scales scales;
  Ids firsts;
  int* words;  // [T, num_words]
  int* tally;  // which is cleared; or null
};

struct UnpackArgs {
  Sizes sizes;
  const int* words;  // [N, num_words]
  const int* end;    // how many of those rows are tokens
  Ids ids;
  float* weights;  // [N, K], or null
  Scales scales;
  int* tally;  // or null
  int alignment;
  int* totals;  // [E/R], to which the counts are added; or null
};

struct SumArgs {
  int num_local_experts, num_ranks, rank;
  const int* counts;  // [R, R + E]: every rank's, as CountArgs has them
  int* rank_prefix;   // [R, R]: the running sums, over the senders, of the tokens for each rank
  int* totals;        // [E/R]: the routes to each local expert, in pinned host memory
};

struct EndsArgs {
  int num_local_experts;
  const int64_t* counts;
  const int* offsets;
  int* ends;    // of each segment's rows, without its padding
  int* totals;  // as above
};

struct OriginsArgs {
  Plan plan;
  bool low_latency;
  int num_ranks, rank;
  int* origins;  // [N, 3]: source rank, token and k. Those of padding are not written.
};

void launch(const CountArgs& args, int device, uintptr_t stream);
void launch(const PackArgs& args, int device, uintptr_t stream);
void launch(const UnpackArgs& args, int device, uintptr_t stream);
void launch(const SumArgs& args, int device, uintptr_t stream);
void launch(const EndsArgs& args, int device, uintptr_t stream);
void launch(const OriginsArgs& args, int device, uintptr_t stream);

}  // namespace ep::deep_ep
