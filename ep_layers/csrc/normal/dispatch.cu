// Dispatch: stage this rank's tokens in its window, then pull each visiting token once and store it
// to all of its rows.
//
// Warp roles. All warps are alike and take each phase's work from a work counter. Warp 0 of a block
// also does the block's waiting, and the first block to arrive opens the operation
// (normal/operation.cuh).
//
//   count, scan  new plan: sort the routes
//   open         exchange headers; new plan: lay out every rank's rows
//   send         stage x, casting it for FP8; new plan: write the lists
//   lists        new plan: copy the lists meant for this rank
//   receive      pull rows; zero the padding
//
// Between its sending tasks, a warp does a task of the last two phases if what that reads has been
// published. It never waits there, so a block waits for other ranks only when no send is left.
//
// Where a GEMM is next, its SMs are idle until rows land, so the grid may have spare blocks. They
// share every phase but `open` and `receive`. They hold no task while they wait, and leave if that
// takes long, so nothing depends on them.
//
// Flags.
//   header_flags[r]    publishes r's header and counts, and that r has stopped reading this window.
//   data_flags[r]      publishes r's staged rows and lists. The warp that ends r's send phase
//                      stores it, after every sending warp has drained its bulk stores and fenced.
//   group_flags[g][r]  the same for group g of that phase alone. Group 0 has the lists.
//   second_flags[r]    publishes r's second header, where the receive phase is a launch of its own.
//   landed[g]          publishes the plan, and the visits whose first expert is in group g, to a
//                      GEMM on this GPU. That starts only when every block is past its last wait
//                      for rows or has ended, so it cannot keep those from running on any rank.
#include "../common/results.cuh"
#include "../kernels.cuh"
#include "fp8_rows.cuh"
#include "operation.cuh"
#include "receive.cuh"
#include "sort.cuh"
#include "work.cuh"

namespace ep {
namespace {

__device__ bool open_with_new_plan(const DispatchArgs& args, uint64_t sequence) {
  const Operation& op = args.op;
  const RouteSorter sorter(op, args.routing, sequence);
  // After giving up, peers may be many operations behind, and still reading these counts.
  const bool gave_up = __syncthreads_or(op.channel.own()->gave_up);
  if (!gave_up) sorter.count();
  if (elect_leader(op.channel)) {
    const bool host_waits = op.steps == kSend;
    if (!gave_up) sorter.find_list_starts();
    if (args.staged.base) give_up_if_aborted(op.channel, sequence);
    Verdict verdict = exchange_headers(op.channel, sequence, [&] {
      return header_word(op, [&](Header& header) {
        sorter.report_bad_id(header);
        if (host_waits) header.has_unraised = load_relaxed_system(&op.channel.mailbox->has_error);
      });
    });
    // Such a host raises an earlier error, so the others must too. They agree on it in a second
    // round, which only a rank that waits in a dispatch with a new plan would join.
    if (host_waits && (verdict == kProceed || verdict == kFailed)) {
      const Header& theirs = op.channel.headers(sequence)[threadIdx.x % op.channel.num_ranks];
      const bool all_wait =
          __syncthreads_and(theirs.operation == op.header.operation && theirs.max_recv_rows < 0 &&
                            theirs.refusal >= 0 && !theirs.failed_plan);
      if (__syncthreads_or(theirs.has_unraised) && all_wait) verdict = kUnraised;
    }
    if (verdict == kProceed && !lay_out_rows(op, args.routing, sequence)) verdict = kFailed;
    if (verdict == kProceed) {
      find_sources(op, sequence);
      count_loads(op, args.routing);
    } else {
      mark_failed(op, args.routing, sequence);
    }
    announce(op, sequence, verdict);
  }
  return may_proceed(op.channel);
}

// Staging is faster than pulling, so its groups grow: 1, 2, 4 and the other 9 slices.
constexpr int kNumStagedGroups = 4;

__device__ int staged_group_of(int slice) { return (slice >= 1) + (slice >= 3) + (slice >= 7); }

__device__ int first_staged_token(int group, int num_tokens) {
  if (group >= kNumStagedGroups) return num_tokens;
  return min(((1 << group) - 1) * tokens_per_slice(num_tokens), num_tokens);
}

// One warp's part in the lists and receive phases. T is the rows' type if they are cast to FP8, and
// void if they are not.
template <typename T>
class Receiver {
 public:
  __device__ Receiver(const DispatchArgs& args, uint64_t sequence, Buffer& buffer)
      : args_(args),
        op_(args.op),
        sequence_(sequence),
        buffer_(buffer),
        sent_(op_.channel, sequence),
        puller_(make_mover<T, false>(buffer, op_, args.output, op_.plan.state->num_visits)) {}

  // Whether `read` would read only what has been published.
  __device__ bool is_ready() {
    if (!has_begun_ && args_.makes_plan) return sent_.include(0, buffer_);
    if (!has_begun_) begin();
    Task task;
    if (!work_.peek(task)) return false;
    const Visit* visits = visits_of(task);
    int slice = 0;
    if (lane_idx() < task.count) {
      slice = visits[(task.first + lane_idx()) / puller_.pieces_per_row()].slice;
    }
    return sent_.include(staged_group_of(__reduce_max_sync(kAllLanes, slice)), buffer_);
  }

  __device__ void read() {
    if (has_begun_) {
      pull_next();
      return;
    }
    WorkCounter lists = copy_lists(op_, args_.output.weights);
    lists.finish(false);
    if (lists.has_ended()) begin();
  }

  // For the whole of a spare block.
  __device__ void help_with_lists() {
    const uint64_t deadline = now_ns() + kSpareWaitNs;
    bool have_come = false;
    while (warp_idx() == 0 && !(have_come = sent_.include(0, buffer_))) {
      if (__any_sync(kAllLanes, now_ns() > deadline)) break;
      __nanosleep(500);
    }
    if (__syncthreads_or(have_come)) copy_lists(op_, args_.output.weights).finish(false);
  }

  // For the whole block.
  __device__ bool pull_the_rest() {
    if (op_.plan.num_rows > 0) {  // an intranode step's plan has none of its own
      zero_padding(op_, args_.output, [&](int local) { return op_.plan.segments[local]; });
    }
    if (!block_wait_for_all(op_.channel, &Control::data_flags, sequence_)) return false;
    count_sent(op_, op_.header.wire_bytes());
    if (args_.makes_plan) copy_lists(op_, args_.output.weights).finish_and_wait();
    if (args_.landed) allow_next_kernel();
    buffer_.acquire();
    if (!has_begun_) begin();
    while (pull_next()) {
    }
    return true;
  }

 private:
  __device__ void begin() {
    const Plan& plan = op_.plan;
    int num_visits = plan.state->num_visits;
    if (args_.landed) {
      num_visits = plan.groups->num_by_first[lane_idx() % kNumGroups];
      group_start_ = first_row_of_group(plan, lane_idx());
    }
    work_ = GroupedWork(&op_.channel.own()->progress.receive, args_.landed ? kNumGroups : 1,
                        num_visits * puller_.pieces_per_row(), puller_.batch());
    window_ = args_.staged.base ? args_.staged : op_.channel.own()->window;
    has_begun_ = true;
  }

  __device__ const Visit* visits_of(const Task& task) const {
    if (args_.landed == nullptr) return op_.plan.visits;
    return op_.plan.visits_by_first + __shfl_sync(kAllLanes, group_start_, task.group);
  }

  __device__ bool pull_next() {
    Task task;
    if (!work_.next(task, true)) return false;
    const Channel& channel = op_.channel;
    const Visit* visits = visits_of(task);
    delay_at_random(channel.probe.max_delay_ns);
    puller_.move(task.first, task.count, [&](int index) {
      const Visit visit = visits[index];
      const int source = visit.source;
      const bool is_remote = source != channel.rank, in_x = std::is_void_v<T> && !is_remote;
      const char* tokens = in_x ? args_.x : window_.base + source * window_.bytes;
      return Copy{tokens + visit.token * op_.header.wire_bytes(),
                  op_.plan.route_rows + visit.first_route, static_cast<int>(visit.num_routes), 0,
                  is_remote};
    });
    if (args_.landed && work_.leaves_group()) {
      buffer_.drain();
      if (work_.finish_group(channel.own()->progress.received, false) && lane_idx() == 0) {
        store_release_gpu(args_.landed + task.group, 1);
      }
    }
    return true;
  }

  const DispatchArgs& args_;
  const Operation& op_;
  const uint64_t sequence_;
  Buffer& buffer_;
  SentGroups sent_;
  std::conditional_t<std::is_void_v<T>, RowCopier, Fp8Mover<T, false>> puller_;
  GroupedWork work_;
  WindowTable window_;
  int group_start_ = 0;  // of this lane's group
  bool has_begun_ = false;
};

template <typename T>
__device__ void send(const DispatchArgs& args, uint64_t sequence, Buffer& buffer,
                     Receiver<T>& receiver) {
  const Operation& op = args.op;
  const Channel& channel = op.channel;
  const RouteSorter sorter(op, args.routing, sequence);
  // Without a cast, this rank reads its own tokens from x.
  const bool has_readers = !std::is_void_v<T> || (channel.num_ranks > 1 && op.plan.top_k > 0);
  const int num_tokens = has_readers && !args.staged.base ? op.plan.num_tokens : 0;
  const int64_t x_bytes = op.header.row_bytes();
  auto stager = make_mover<T, true>(buffer, op, args.output, num_tokens);
  const int group_tokens =
      first_staged_token(lane_idx() + 1, num_tokens) - first_staged_token(lane_idx(), num_tokens);
  GroupedWork work(&channel.own()->progress.send, kNumStagedGroups,
                   group_tokens * stager.pieces_per_row(), stager.batch(),
                   args.makes_plan ? sorter.num_chunks() : 0);
  const bool is_sliced = (op.steps & kReceive) && pays_to_slice(channel, num_tokens * x_bytes);
  buffer.acquire();  // the bulk stores come after the peers' last reads
  const auto stage = [&](const Task& task) {
    if (task.extra >= 0) return sorter.place_chunk(task.extra);
    const int first_token = first_staged_token(task.group, num_tokens);
    stager.move(task.first, task.count, [&](int index) {
      return Copy{args.x + (first_token + index) * x_bytes, nullptr, 1, first_token + index};
    });
  };
  // More pulls between the stagings would let a rank with many rows hold up the others.
  const int num_published = is_sliced ? kNumStagedGroups - 1 : 0;
  send_and_read(channel, sequence, buffer, work, num_published, stage, receiver, 1);
}

// With kBulk, plain rows move by bulk copies. Leaving out the other way saves registers.
template <typename T, bool kBulk = false>
__global__ __launch_bounds__(kNumThreads,
                             1) void dispatch(const __grid_constant__ DispatchArgs args) {
  const Operation& op = args.op;
  const uint64_t sequence = op.channel.own()->sequence + (op.steps & kSend ? 1 : 0);
  start_clock(op);
  start_timeline(op.channel);
  Buffer buffer(kBulk || !std::is_void_v<T> ? op.channel.buffer_bytes : 0);
  if (kBulk && EP_HAS_TMA) __builtin_assume(buffer.bytes() > 0);
  bool ok, judges = false;
  if (op.steps & kSend) {
    ok = args.makes_plan ? open_with_new_plan(args, sequence)
                         : open_on_plan(op, sequence, args.staged.base);
  } else {
    ok = !op.header.refusal;  // otherwise the host has allocated no rows and no lists
    judges = publish_second_header(op, sequence);
    if (judges && !ok) mark_failed(op, args.routing, sequence);
  }
  const bool receives = (op.steps & kReceive) && !is_spare_block(op.channel);
  bool has_rows = false;
  if (ok) {
    Receiver<T> receiver(args, sequence, buffer);
    if (op.steps & kSend) send<T>(args, sequence, buffer, receiver);
    if ((op.steps & kReceive) && !receives && args.makes_plan) receiver.help_with_lists();
    has_rows = receives && receiver.pull_the_rest();
    buffer.drain();
  }
  if (receives && !has_rows) fill_failed(op, args.output, op.plan.state->failed);
  if (judges) judge_second_headers(op, sequence);
  close_operation(op.channel, sequence, op.steps == kSend, args.landed);
}

}  // namespace

const void* dispatch_kernel(DType dtype, bool casts, bool in_bulk) {
  if (in_bulk && !casts) return reinterpret_cast<const void*>(dispatch<void, true>);
  return kernel_for_pieces(dtype, casts, [](auto* type) {
    return reinterpret_cast<const void*>(dispatch<std::remove_pointer_t<decltype(type)>>);
  });
}

}  // namespace ep
