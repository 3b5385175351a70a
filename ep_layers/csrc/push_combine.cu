// Low-latency combine: sum each visiting token's rows in place in shared memory, and send the sum
// by TMA to a fixed place on its home; then, there, sum each token's. The two halves are one launch
// or two. A float per row ("values") can travel home beside them.
//
// Warp roles. All warps sum. Where there are fewer sums than warps, each sum is cut into parts. A
// block's last warp also stores headers, and warp 0 waits for the flags.
//
// Flags.
//   data_flags[r]  publishes the header, sums and values that r pushed to this rank, after every
//                  warp has waited for its bulk stores. low_latency/exchange.cuh says who stores
//                  it, and why the slot is free.
#include "common/results.cuh"
#include "common/sum_rows.cuh"
#include "kernels.cuh"
#include "low_latency/exchange.cuh"

namespace ep {
namespace {

// For the whole block: does its share of the sums describe(0), ..., describe(num_sums - 1).
template <typename Summer, typename Describe>
__device__ void sum_share(Summer& summer, int row_bytes, int num_sums, int share,
                          Describe describe) {
  constexpr int kSmallestPart = 1024;
  if (row_bytes == 0 || num_sums == 0) return;
  const int num_warps = gridDim.x * kNumWarps;
  const int part_bytes =
      max(kSmallestPart, round_up(ceil_div(row_bytes, max(1, num_warps / num_sums)), 128));
  const int num_parts = ceil_div(row_bytes, part_bytes), num_items = num_sums * num_parts;
  for (int first = share + gridDim.x * warp_idx(); first < num_items; first += 32 * num_warps) {
    const int count = min(32, ceil_div(num_items - first, num_warps));
    Sum sum = {};
    if (lane_idx() < count) {
      const int item = first + lane_idx() * num_warps;
      sum = describe(item / num_parts);
      sum.begin = item % num_parts * part_bytes;
      sum.end = min(sum.begin + part_bytes, row_bytes);
    }
    summer.run(sum, count);
  }
}

__device__ float* values_on(const Operation& op, const Slot& slot, int rank) {
  return reinterpret_cast<float*>(slot.on(rank) + op.header.lists_offset);
}

template <typename T>
__device__ void send(const CombineArgs& args, const Slot& slot, int share, int num_visits,
                     Buffer& buffer) {
  const Operation& op = args.op;
  const Channel& channel = op.channel;
  const Plan& plan = op.plan;
  if (warp_idx() == kNumWarps - 1) {
    for_ranks_of_share(channel, share, [&](int rank) {
      store_header(channel, rank, slot.sequence, header_word_on_plan(op));
    });
  }
  if (!slot.is_usable(op.header)) return;
  if (args.has_values) {
    for (int i = share * kNumThreads + threadIdx.x; i < num_visits * plan.top_k;
         i += grid_threads()) {
      if (const int row = plan.route_rows[i]; row >= 0) {
        const VisitIndex visit(channel, i / plan.top_k);
        values_on(op, slot, visit.rank)[visit.token * plan.top_k + i % plan.top_k] =
            args.values[row];
      }
    }
  }
  const int64_t row_bytes = op.header.row_bytes();
  const int num_peers = channel.num_ranks - 1;  // the last turn is this rank's, which sends nothing
  RowSummer<T, kPushesByTma> summer(buffer, args.rows, args.weights, nullptr, row_bytes);
  sum_share(summer, row_bytes, num_visits / channel.num_ranks * num_peers, share, [&](int i) {
    const int index = i + i / num_peers;
    const VisitIndex visit(channel, index);
    return Sum{
        slot.on(visit.rank) + (channel.rank * op.header.slot_tokens + visit.token) * row_bytes,
        plan.route_rows + index * plan.top_k, plan.top_k};
  });
  buffer.drain();
}

template <typename T>
__device__ void receive(const CombineArgs& args, const Slot& slot, Verdict verdict,
                        Buffer& buffer) {
  const Operation& op = args.op;
  const Plan& plan = op.plan;
  const int64_t row_bytes = op.header.row_bytes();
  if (verdict == kProceed) verdict = judge_headers(op.channel, slot.sequence);
  if (!conclude(op, slot, verdict)) return fill_with_nan(args);
  buffer.acquire();
  if (args.has_values) collect_values(args, values_on(op, slot, op.channel.rank));
  RowSummer<T> summer(buffer, args.rows, args.weights, slot.on(op.channel.rank), row_bytes);
  sum_share(summer, row_bytes, plan.num_tokens, blockIdx.x, [&](int token) {
    return Sum{args.y + token * row_bytes, plan.terms + token * plan.top_k, plan.top_k};
  });
  buffer.finish();
}

template <typename T>
__global__ __launch_bounds__(kNumThreads,
                             1) void push_combine(const __grid_constant__ CombineArgs args) {
  const Operation& op = args.op;
  Buffer buffer(op.channel.buffer_bytes);
  const int num_visits = op.plan.state ? op.plan.state->num_visits : 0;  // 0 too if the plan failed
  exchange(
      op, [&](const Slot& slot, int share) { send<T>(args, slot, share, num_visits, buffer); },
      [&](const Slot& slot, Verdict verdict) { receive<T>(args, slot, verdict, buffer); });
}

}  // namespace

const void* push_combine_kernel(DType dtype) {
  if (dtype == kBFloat16) return reinterpret_cast<const void*>(push_combine<__nv_bfloat16>);
  if (dtype == kFloat16) return reinterpret_cast<const void*>(push_combine<__half>);
  return reinterpret_cast<const void*>(push_combine<float>);
}

}  // namespace ep
