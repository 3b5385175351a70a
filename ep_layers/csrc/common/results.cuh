// The parts of results that no row is moved to: padding, values, and all of a failed call's.
#pragma once

#include "../kernels.cuh"
#include "rows.cuh"

namespace ep {

// Threads `thread` of `num_threads` set every byte of rows [begin, end) and their weights and
// scales.
__device__ inline void fill_rows(const Header& header, const Output& output, int64_t begin,
                                 int64_t end, uint8_t byte, int thread, int num_threads) {
  const auto fill_part = [&](void* array, int64_t row_bytes) {
    char* start = array ? static_cast<char*>(array) + begin * row_bytes : nullptr;
    fill(start, (end - begin) * row_bytes, byte, thread, num_threads);
  };
  fill_part(output.rows, header.encoding & kStaysFp8 ? header.hidden : header.row_bytes());
  fill_part(output.weights, sizeof(float));
  fill_part(output.scales, sizeof(float) * ceil_div(header.hidden, int64_t{128}));
}

// For all blocks that stay. segment_of(e) gives local expert e's Segment.
template <typename SegmentOf>
__device__ void zero_padding(const Operation& op, Output output, SegmentOf segment_of) {
  const Plan& plan = op.plan;
  const int num_blocks = num_staying_blocks(op.channel);
  if (plan.alignment > 1) {
    for (int local = blockIdx.x; local < plan.num_local_experts; local += num_blocks) {
      const Segment segment = segment_of(local);
      fill_rows(op.header, output, segment.end, segment.padded_end, 0, threadIdx.x, kNumThreads);
    }
  }
  const int end = segment_of(plan.num_local_experts - 1).padded_end;
  if (output.zeroes_tail) {
    fill_rows(op.header, output, end, plan.num_rows, 0, grid_thread(), num_blocks * kNumThreads);
  } else if (output.weights && warp_idx() == kNumWarps - 2) {  // a warp that often has no rows
    fill(output.weights + end, sizeof(float) * (plan.num_rows - end), 0,
         32 * blockIdx.x + lane_idx(), 32 * num_blocks);
  }
}

// For all blocks that stay. A failed plan has only padding, which is zero. Rows that should have
// come are NaN.
__device__ inline void fill_failed(const Operation& op, const Output& output, bool plan_failed) {
  fill_rows(op.header, output, 0, op.plan.num_rows, plan_failed ? 0 : kNanByte, grid_thread(),
            num_staying_blocks(op.channel) * kNumThreads);
}

// For one block: a plan with no rows.
__device__ inline void mark_failed(const Operation& op, const Routing& routing, uint64_t sequence) {
  if (threadIdx.x == 0) *op.plan.state = {static_cast<int64_t>(sequence), true, 0};
  for (int local = threadIdx.x; local < op.plan.num_local_experts; local += kNumThreads) {
    op.plan.segments[local] = {0, 0};
    routing.tokens_per_expert[local] = routing.offsets[local] = 0;
  }
}

// For the whole grid: a failed combine.
__device__ inline void fill_with_nan(const CombineArgs& args) {
  const int64_t num_tokens = args.op.plan.num_tokens;
  fill(args.y, num_tokens * args.op.header.row_bytes(), kNanByte, grid_thread(), grid_threads());
  fill(args.route_values, sizeof(float) * num_tokens * args.op.plan.top_k, kNanByte, grid_thread(),
       grid_threads());
}

// For the whole grid: takes the values that came back to this rank's window.
__device__ inline void collect_values(const CombineArgs& args, const float* values) {
  const Plan& plan = args.op.plan;
  for (int64_t id = grid_thread(); id < plan.num_tokens * plan.top_k; id += grid_threads()) {
    args.route_values[id] = plan.terms[id] == kNoRoute ? 0.f : __ldcg(&values[id]);
  }
}

}  // namespace ep
