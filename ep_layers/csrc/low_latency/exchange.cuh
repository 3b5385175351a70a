// The one trip of a low-latency operation.
//
// A rank stores rows and a header into fixed places of every rank's window and control block, and
// then its data flag there. Rows that are to be pulled go into its own window alone. Nothing is
// acknowledged. Operation s uses slot s % 4 of both, and the host queues the receiving half of s-2
// before the sending half of s. So a rank that sends s has seen every flag of s-2, whose senders
// had all received s-4: no rank still reads the slot, in any window.
#pragma once

#include "../common/headers.cuh"

namespace ep {

// One operation's slot of the windows. Rows come first, as [R][slot_tokens], by sender. At
// Header::lists_offset, dispatch has PushedRoute[R][slot_tokens · K] and then each sender's routes
// per expert, int[R][kMaxPushedExperts]. Combine has float[slot_tokens · K], the routes' values.
struct Slot {
  uint64_t sequence;
  char* base;
  int64_t window_bytes;

  Slot() = default;
  __device__ Slot(uint64_t sequence, WindowTable window)
      : sequence(sequence),
        base(window.base +
             sequence % kNumSlots * (static_cast<uint64_t>(window.bytes) / kNumSlots)),
        window_bytes(window.bytes) {}

  __device__ char* on(int rank) const { return base + rank * window_bytes; }
  // Whether this rank may use it: its call is well-formed, and the window is large enough.
  __device__ bool is_usable(const Header& header) const {
    return !header.refusal && header.window_bytes <= window_bytes;
  }
};

// Items go round the blocks, so a few of them take only the first warps of each.
__device__ inline int num_warps() { return gridDim.x * kNumWarps; }
__device__ inline int first_item(int share) { return share + gridDim.x * warp_idx(); }

__device__ inline int rank_of_turn(const Channel& channel, int turn) {
  const int rank = channel.rank + 1 + turn;
  return rank < channel.num_ranks ? rank : rank - channel.num_ranks;
}

// For one warp. A receiver learns from the number of tokens where their rows are.
__device__ inline void push_header_on_plan(const Operation& op, const Slot& slot, int target) {
  store_header(op.channel, target, slot.sequence, header_word(op, [&](Header& header) {
                 name_plan(op.plan, header);
                 header.num_tokens = op.plan.num_tokens;
               }));
}

// For one warp: calls send_to(rank) for the ranks that this share writes headers to.
template <typename SendTo>
__device__ void for_ranks_of_share(const Channel& channel, int share, SendTo send_to) {
#pragma unroll 1
  for (int turn = gridDim.x - 1 - share; turn < channel.num_ranks; turn += gridDim.x) {
    send_to(rank_of_turn(channel, turn));
  }
}

// The last warps have the fewest rows, so the block's other work is theirs.
constexpr int kFlagWarp = kNumWarps - 1, kCounterWarp = kNumWarps - 2;

// What one warp of a block reads of the control block for all.
struct Opened {
  uint64_t sequence;
  WindowTable window;
  bool gave_up;
  bool is_overwritten;  // a graph has replayed since the start, and peers may have reused the slot
  bool has_arrived;     // a hook's first look has found every flag
  uint32_t share;
};

// For one warp: a look at the flags, in far fewer instructions than wait_for_all's. Returns the
// ranks that are late, or all where a rank has given up or the warp has too few lanes.
__device__ inline uint32_t find_late_ranks(const Channel& channel, uint64_t sequence) {
  if (channel.num_ranks > 32) return kAllLanes;
  const Control* own = channel.own();
  const int rank = min(lane_idx(), channel.num_ranks - 1);
  const uint64_t from = load_relaxed_system(&own->abort_flags[rank].from_sequence);
  const uint64_t flag = load_acquire_system(&own->data_flags[rank]);
  __syncwarp();
  return __any_sync(kAllLanes, from != 0) ? kAllLanes : __ballot_sync(kAllLanes, flag < sequence);
}

// For one warp: wait_for_all, after some such looks.
__device__ inline bool wait_for_flags(const Channel& channel, uint64_t sequence) {
  constexpr int kLooks = 32;
  if (channel.num_ranks <= 32) {
    uint32_t late = kAllLanes;
    int64_t sent_at;
    int looks = 0;
#pragma unroll 1
    for (; late && looks < kLooks; ++looks) {
      if (late >> channel.rank & 1) sent_at = now_ns();
      late = find_late_ranks(channel, sequence);
    }
    if (looks > 1 && blockIdx.x == 0 && lane_idx() == 0) {
      add_to_counter(channel, &Counters::wait_ns, now_ns() - sent_at);
    }
    if (__builtin_expect(!late, true)) return true;
  }
  return wait_for_all(channel, &Control::data_flags, sequence);
}

// For the whole block.
__device__ inline void open_operation(const Operation& op, bool by_counter, Opened& opened) {
  Control* own = op.channel.own();
  if (warp_idx() == kFlagWarp) {
    const bool sends = op.steps & kSend, gave_up = own->gave_up;
    const WindowTable window = own->window;
    const uint64_t last = own->sequence;
    const uint64_t saved = load_relaxed_system(sends ? &own->sequence : op.saved_sequence);
    const bool has_arrived = !sends && !find_late_ranks(op.channel, saved);
    if (lane_idx() == 0) {
      opened.sequence = saved + sends;
      opened.window = window;
      opened.gave_up = gave_up;
      opened.is_overwritten = last - saved >= kNumSlots / 2;
      opened.has_arrived = has_arrived;
    }
  } else if (threadIdx.x == 32 * kCounterWarp) {
    opened.share = by_counter ? atomicAdd(&own->progress.send.next, 1u) : blockIdx.x;
  }
  __syncthreads();
}

// For one warp, once its block has sent a share. The block that ends the last share stores the
// flags, which publish the writes of all shares.
__device__ inline void end_share(const Channel& channel, const Opened& opened, bool by_counter) {
  Control* own = channel.own();
  uint32_t& done = own->progress.send.done;
  const bool last = lane_idx() == 0 && add_acquire_release_gpu(&done, 1) == gridDim.x - 1;
  if (__any_sync(kAllLanes, last) && !opened.gave_up) {
    signal_all(channel, &Control::data_flags, opened.sequence);
  }
  if (last && !by_counter) {  // every block has read the sequence number
    done = 0;
    own->sequence = opened.sequence;
  }
}

// For one thread of each block, once the block has no further use for the work counters: the last
// one clears them and counts the operation. It needs no fence, because what a block has read of
// them, or added to them, has come back before the barrier that precedes this.
__device__ inline void close_send(const Channel& channel, uint64_t sequence) {
  Control* own = channel.own();
  Progress& progress = own->progress;
  if (atomicAdd(&progress.num_exited, 1u) != gridDim.x - 1) return;
  progress.send.next = progress.send.done = progress.num_exited = 0;
  own->sequence = sequence;
}

// For the whole block: runs the halves named by op.steps.
//
// The sending half is cut into one send(slot, share) per block. In a launch that goes on to wait,
// blocks take shares from a counter, so that none waits while a share is left.
// prepare(slot) is the part of the receiving half that needs nothing from other
// ranks, and passes the time of the flags' fences. receive(slot, verdict, prepared) is called once
// every rank's flag is in, with kProceed, and is left to compare the headers; or with why it
// cannot.
template <typename Send, typename Prepare, typename Receive>
__device__ void exchange(const Operation& op, Send send, Prepare prepare, Receive receive) {
  __shared__ Opened opened;
  const Channel& channel = op.channel;
  const bool sends = op.steps & kSend, receives = op.steps & kReceive;
  const bool by_counter = sends && receives;
  if (!receives) allow_next_kernel();
  start_clock(op);
  open_operation(op, by_counter, opened);
  const Slot slot = {opened.sequence, opened.window};
  decltype(prepare(slot)) prepared;
  for (uint32_t share = sends ? opened.share : gridDim.x;;) {
    const bool has_share = share < gridDim.x;
    if (has_share) {
      // After giving up, peers may be many operations behind, and still reading this slot.
      if (!opened.gave_up) send(slot, share);
      if (share == 0 && threadIdx.x == 0 && op.saved_sequence) *op.saved_sequence = slot.sequence;
      __syncthreads();
      if (warp_idx() == kFlagWarp) end_share(channel, opened, by_counter);
      if (by_counter && threadIdx.x == 32 * kCounterWarp) {
        opened.share = atomicAdd(&channel.own()->progress.send.next, 1u);
      }
    }
    prepared = prepare(slot);
    if (!has_share || !by_counter) break;
    __syncthreads();
    if ((share = opened.share) >= gridDim.x) break;
  }
  if (by_counter && threadIdx.x == 32 * kCounterWarp) close_send(channel, slot.sequence);
  if (receives) {
    Verdict verdict = opened.is_overwritten ? kFailed : kProceed;
    if (!opened.has_arrived &&
        !__syncthreads_and(warp_idx() != kFlagWarp || wait_for_flags(channel, slot.sequence))) {
      verdict = kPeerMissing;
    }
    // Not before a wait: its blocks would idle on SMs that a peer on this GPU may need.
    allow_next_kernel();
    receive(slot, verdict, prepared);
  }
  if (blockIdx.x == 0 && threadIdx.x == 0) stop_clock(channel);  // this warp has the most to do
}

// For the whole block: every block draws the verdict, and one of them tells the host.
__device__ inline bool conclude(const Operation& op, const Slot& slot, Verdict verdict) {
  if (__builtin_expect(verdict == kProceed && op.report_id == 0, true)) return true;
  if (blockIdx.x == 0 && warp_idx() == 0) tell_host(op, slot.sequence, verdict);
  return verdict == kProceed;
}

// A visit is a token of one rank, here or not: token t of the rank of turn u is number t · R + u.
// Plan::route_rows holds K rows for each, or kNoRoute.
struct VisitIndex {
  int token, rank;

  VisitIndex() = default;
  __device__ VisitIndex(const Channel& channel, uint32_t visit)
      : token(visit / channel.num_ranks),
        rank(rank_of_turn(channel, visit - token * channel.num_ranks)) {}
};

}  // namespace ep
