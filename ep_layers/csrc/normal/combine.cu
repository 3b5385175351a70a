// Combine: sum each visiting token's rows and push the sum to a slot in its source rank's window,
// then sum each own token's slots and own rows. A float per row ("values") can travel back beside
// them.
//
// Warp roles. All warps are alike and take each phase's work from a work counter. Warp 0 of a block
// also does the block's waiting, and the first block to arrive opens the operation
// (normal/operation.cuh). Between its sending tasks, a warp sums tokens whose slots have been
// published. It never waits for them there, so a block waits for other ranks' rows only when no
// send is left to take.
//
// The last sums may be a second launch, on more SMs. That one finds all its flags set.
//
// Flags.
//   header_flags[r]    publishes r's header, and that r no longer uses its window.
//   data_flags[r]      publishes the slots and values that r wrote into this rank's window. The
//                      warp that ends r's send phase stores it, after every sending warp has
//                      drained its bulk stores and fenced.
//   group_flags[g][r]  the same for group g of that phase. Groups 0 to g hold the slots of this
//                      rank's slices 0 to g.
//   finished[g]        at its full count, publishes the rows of expert group g from a GEMM on this
//                      GPU. This kernel starts only when every block of that one is running or has
//                      ended, and none of them waits, so the wait for it needs no deadline.
#include <type_traits>

#include "../common/results.cuh"
#include "../common/sum_rows.cuh"
#include "../kernels.cuh"
#include "operation.cuh"
#include "work.cuh"

namespace ep {
namespace {

__device__ float* values_of(const Operation& op, int rank) {
  // On a saved plan every rank has the same lists_offset.
  return reinterpret_cast<float*>(op.channel.window(rank) + op.header.lists_offset);
}

__device__ void send_values(const CombineArgs& args, const Visit& visit) {
  const Plan& plan = args.op.plan;
  float* values = values_of(args.op, visit.source);
  for (int route = visit.first_route; route < visit.first_route + visit.num_routes; ++route) {
    values[plan.route_ids[route]] = args.values[plan.route_rows[route]];
  }
}

// One warp's part in summing this rank's own tokens.
template <typename Summer>
class Receiver {
 public:
  __device__ Receiver(const CombineArgs& args, uint64_t sequence, Buffer& buffer)
      : args_(args),
        op_(args.op),
        sequence_(sequence),
        buffer_(buffer),
        sent_(op_.channel, sequence),
        summer_(buffer, args.rows, args.weights, op_.channel.window(op_.channel.rank),
                op_.header.row_bytes()),
        num_tokens_(op_.header.hidden ? op_.plan.num_tokens : 0),
        batch_(
            items_per_task(num_tokens_, op_.header.row_bytes() * op_.plan.top_k >= 65536 ? 1 : 4)),
        work_(&op_.channel.own()->progress.receive, ceil_div(num_tokens_, batch_)) {}

  __device__ bool is_ready() {
    int task;
    if (!work_.peek(task)) return false;
    const int last_token = min((task + 1) * batch_, num_tokens_) - 1;
    return sent_.include(last_token / tokens_per_slice(num_tokens_), buffer_);
  }

  __device__ void read() { sum_next(); }

  // For the whole grid, behind data_flags.
  __device__ void sum_the_rest() {
    buffer_.acquire();
    count_sent(op_, op_.header.row_bytes());
    if (args_.has_values) collect_values(args_, values_of(op_, op_.channel.rank));
    while (sum_next()) {
    }
  }

 private:
  __device__ bool sum_next() {
    int task;
    if (num_tokens_ == 0 || !work_.next(task)) return false;
    const Plan& plan = op_.plan;
    const int64_t token = task * batch_ + lane_idx();
    delay_at_random(op_.channel.probe.max_delay_ns);
    summer_.run(
        {args_.y + token * op_.header.row_bytes(), plan.terms + token * plan.top_k, plan.top_k},
        min(batch_, num_tokens_ - task * batch_));
    return true;
  }

  const CombineArgs& args_;
  const Operation& op_;
  const uint64_t sequence_;
  Buffer& buffer_;
  SentGroups sent_;
  Summer summer_;
  const int num_tokens_, batch_;
  WorkCounter work_;
};

// This lane's group of the visits to send: by their last expert beside a GEMM, or else by slice.
struct VisitRange {
  int start, count;
};

__device__ VisitRange range_of_lane(const CombineArgs& args) {
  const Plan& plan = args.op.plan;
  const int group = lane_idx() % kNumGroups;
  if (args.finished) return {first_row_of_group(plan, group), plan.groups->num_by_last[group]};
  if (args.op.header.hidden == 0 || args.op.channel.num_ranks == 1) return {};
  int start = 0;
#pragma unroll
  for (int earlier = 0; earlier < kNumGroups; ++earlier) {
    start = max(start, earlier < group ? plan.groups->slice_ends[earlier] : 0);
  }
  return {start, max(plan.groups->slice_ends[group] - start, 0)};
}

// For one warp: waits until the GEMM has finished every group of experts up to `last`.
__device__ void wait_for_gemm(const CombineArgs& args, int last) {
  const Plan& plan = args.op.plan;
  if (const int group = lane_idx(); group <= last) {
    const uint32_t num_rows = first_row_of_group(plan, group + 1) - first_row_of_group(plan, group);
    const uint32_t total = num_rows * ceil_div<uint32_t>(args.op.header.hidden, kCountedColumns);
    while (load_acquire_gpu(args.finished + group) != total) __nanosleep(256);
  }
  __syncwarp();
}

template <typename Summer>
__device__ void send(const CombineArgs& args, uint64_t sequence, Buffer& buffer,
                     Receiver<Summer>& receiver) {
  const Operation& op = args.op;
  const Channel& channel = op.channel;
  const int64_t row_bytes = op.header.row_bytes();
  const WindowTable window = channel.own()->window;
  const int num_visits = op.plan.state->num_visits;
  const Visit* visits = args.finished ? op.plan.visits_by_last : op.plan.visits;
  const VisitRange range = range_of_lane(args);
  // Beside a GEMM, a token's last expert on any rank is seldom an early one.
  const bool is_sliced = !args.finished && pays_to_slice(channel, num_visits * row_bytes);
  // What is summed after the last send leaves the link idle. So a slice has a task for each warp,
  // and the last tasks are short.
  int batch = items_per_task(num_visits, row_bytes >= 8192 ? 4 : 16);
  if (is_sliced) batch = items_per_task(2 * range.count, batch);
  if (lane_idx() >= kNumGroups - 2) batch = ceil_div(batch, 4);
  GroupedWork work(&channel.own()->progress.send, kNumGroups, range.count, batch,
                   args.has_values ? ceil_div(num_visits, 32) : 0);

  Summer summer(buffer, args.rows, args.weights, nullptr, row_bytes);
  summer.push_in_bulk(channel.probe.timeline);
  buffer.acquire();  // the bulk stores below come after the peers' last reads
  int num_finished = args.finished ? 0 : kNumGroups;
  const auto push = [&](const Task& task) {
    if (task.group >= num_finished) {
      wait_for_gemm(args, task.group);
      buffer.acquire();
      num_finished = task.group + 1;
    }
    const int first = __shfl_sync(kAllLanes, range.start, task.group) + task.first;
    if (task.extra >= 0) {
      const int index = 32 * task.extra + lane_idx();
      const uint64_t since = time_for(channel.probe.timeline);
      if (index < num_visits) send_values(args, op.plan.visits[index]);
      mark_busy(channel.probe.timeline, since, true);
    } else if (task.count > 0) {
      Sum sum = {};
      if (lane_idx() < task.count) {
        const Visit visit = visits[first + lane_idx()];
        if (const int source = visit.source; source != channel.rank) {
          sum = {window.base + source * window.bytes + visit.slot * row_bytes,
                 op.plan.route_rows + visit.first_route, static_cast<int>(visit.num_routes)};
        }
      }
      summer.push(sum, task.count);
    }
  };
  // Every fourth warp only sends, or the link would idle while all of them sum a new slice.
  const int sums_per_send = warp_idx() % 4 == 0 ? 0 : 8;
  send_and_read(channel, sequence, buffer, work, is_sliced ? kNumGroups - 1 : 0, push, receiver,
                sums_per_send);
}

// Both ways to move rows in one kernel would need too many registers. With kBulk, only sums of over
// 32 terms go by vectors.
template <typename T, bool kBulk>
__global__ __launch_bounds__(kNumThreads,
                             1) void combine(const __grid_constant__ CombineArgs args) {
  const Operation& op = args.op;
  const bool sends = op.steps & kSend, sums = op.steps & kReceive;
  const uint64_t sequence = op.channel.own()->sequence + sends;
  start_clock(op);
  if (sends) start_timeline(op.channel);
  Buffer buffer(kBulk ? op.channel.buffer_bytes : 0);
  bool ok = sends ? open_on_plan(op, sequence) : op.channel.own()->is_half_done;
  if (ok) {
    Receiver<std::conditional_t<kBulk, RowSummer<T, 1>, RowSummer<T>>> receiver(args, sequence,
                                                                                buffer);
    if (sends) send(args, sequence, buffer, receiver);
    if (args.finished) follow_previous_kernel();  // y may be in memory that the GEMM reads
    ok = block_wait_for_all(op.channel, &Control::data_flags, sequence);
    if (ok && sums) receiver.sum_the_rest();
    buffer.drain();
  } else if (args.finished) {
    follow_previous_kernel();
  }
  if (!ok && sums) fill_with_nan(args);
  close_operation(op.channel, sequence, ok && !sums);
}

template <typename T>
const void* kernel_of(bool in_bulk) {
  return reinterpret_cast<const void*>(in_bulk ? combine<T, true> : combine<T, false>);
}

}  // namespace

const void* combine_kernel(DType dtype, bool in_bulk) {
  if (dtype == kBFloat16) return kernel_of<__nv_bfloat16>(in_bulk);
  return dtype == kFloat16 ? kernel_of<__half>(in_bulk) : kernel_of<float>(in_bulk);
}

}  // namespace ep
