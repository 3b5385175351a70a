// Each kernel's arguments, and its address for cudaLaunchKernel.
#pragma once

#include "common/layout.cuh"
#include "forwarding/record.cuh"
#include "normal/opening.h"

namespace ep {

// The inputs and small outputs of a dispatch that makes a new plan.
struct Routing {
  const void* ids;  // [T·K]
  bool ids_are_int64;
  const float* weights;        // [T·K]
  int64_t* tokens_per_expert;  // [E/R]
  int* offsets;                // [E/R]
  int64_t* loads;              // [E/R], to which tokens_per_expert is added; or null
  Records records;             // in forwarding's intranode step, in place of `ids` and `weights`

  __device__ int64_t id(int64_t route) const {
    return ids_are_int64 ? static_cast<const int64_t*>(ids)[route]
                         : static_cast<const int*>(ids)[route];
  }
};

struct DispatchArgs {
  Operation op;
  Routing routing;
  bool makes_plan;
  const char* x;       // [T, H]
  WindowTable staged;  // in an intranode step, where every rank's x lies, as it travels
  Output output;
  bool may_overflow;  // low-latency mode: N is less than the worst case
  // Normal mode, where a GEMM follows this kernel on its stream and starts early: a zeroed flag per
  // group of experts, set once the group's rows have landed, and one more for the kernel's end. The
  // plan has no padding. Or null.
  uint32_t* landed;
  int planning_sms;  // normal mode: those for the phases that cross no link, or 0
};

struct CombineArgs {
  Operation op;
  const char* rows;      // [N, H]; H is 0 where only values travel
  const float* weights;  // [N] or null
  char* y;               // [T, H]
  bool has_values;
  const float* values;  // [N]
  float* route_values;  // [T·K]
  // Low-latency mode, for K up to 32 and rows of whole 16-byte vectors: the weights are known only
  // on the source rank, so each route's row travels as it is, to row token · K + k of the window.
  bool by_route;
  const float* route_weights;  // [T·K]
  // Normal mode, where this kernel starts beside the GEMM that writes `rows`: the rows that it has
  // finished in each group of experts, counted as common/groups.h says. Or null.
  const uint32_t* finished;
  int summing_sms;  // with `finished`: those of a second launch for the last sums, or 0
};

struct WeightGradArgs {
  Plan plan;
  int row_bytes;
  char* grad;            // [N, H], scaled in place
  const char* rows;      // [N, H], or null
  const float* weights;  // [N]
  float* dots;           // [N], with `rows`
};

// What forwarding does on a token's source rank, for op.plan.num_tokens rows of output. Rows
// [own_begin, own_end) of a chunk's message stay in this node, and lie at `own_rows` instead.
struct ForwardingArgs {
  Operation op;
  const char* input;
  const int* index;  // a token or -1 for each row packed, and K terms for each sum
  char* output;
  char* own_rows;
  int own_begin, own_end;
  // Beside the sums, or null: each route's value, from the row in which it travelled.
  const float* values;  // [S, K]
  const int* slots;     // [T, K]
  float* route_values;  // [T, values_top_k]
  int values_top_k;
};
enum ForwardingStep { kPack, kSum };

const void* forwarding_kernel(ForwardingStep step, DType dtype, bool casts);
const void* dispatch_kernel(DType dtype, bool casts, bool in_bulk);  // the last: it has buffers
const void* combine_kernel(DType dtype, bool in_bulk);
const void* push_dispatch_kernel(DType dtype, bool casts);
const void* push_combine_kernel(DType dtype);
const void* combine_weight_grad_kernel(DType dtype);
const void* leave_kernel();  // takes a Channel
const void* meet_kernel();   // takes a Channel

}  // namespace ep
