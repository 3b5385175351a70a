// Every wait: between the warps of one kernel, and between ranks.
#pragma once

#include "counters.cuh"
#include "layout.cuh"
#include "ptx.cuh"
#include "rank_set.cuh"

namespace ep {

using FlagArray = uint64_t (Control::*)[kMaxRanks];

// For one warp: publishes its writes, to other ranks too if `system`, and counts its tasks as done.
// True in the one warp that reaches `total`, which has then acquired the writes of all the others.
__device__ inline bool count_done(uint32_t* done, uint32_t count, uint32_t total, bool system) {
  __syncwarp();
  bool last = false;
  if (lane_idx() == 0) {
    system ? fence_system() : fence_gpu();
    last = atomicAdd(done, count) + count == total;
    if (last) fence_gpu();
  }
  __syncwarp();
  return __shfl_sync(kAllLanes, last, 0);
}

// One warp's share of a phase. All lanes call everything. Only running warps hold tasks, so a
// phase ends however few blocks are resident.
class WorkCounter {
 public:
  WorkCounter() = default;

  // There is always a task 0, so that some warp is the one to finish the phase.
  __device__ WorkCounter(Phase* phase, int total) : phase_(phase), total_(max(total, 1)) { draw(); }

  // The task that `next` would give.
  __device__ bool peek(int& task) {
    if (!has_drawn_) draw();
    const uint32_t drawn = __shfl_sync(kAllLanes, drawn_, 0);
    task = drawn;
    return drawn < total_;
  }

  // If it draws ahead, that latency passes while the caller works, but the warp holds two tasks.
  __device__ bool next(int& task, bool draws_ahead = true) {
    if (!peek(task)) return false;
    ++num_taken_;
    has_drawn_ = false;
    if (draws_ahead) draw();
    return true;
  }

  // As count_done, for the tasks since the last call: true in the one warp that ends the phase.
  __device__ bool finish(bool system) {
    const int count = num_taken_;
    num_taken_ = 0;
    return count > 0 && count_done(&phase_->done, count, total_, system);
  }

  // Whether the phase has ended, which makes all of its writes visible. It does not wait.
  __device__ bool has_ended() const {
    const bool has_ended = lane_idx() == 0 && load_acquire_gpu(&phase_->done) == total_;
    __syncwarp();
    return __any_sync(kAllLanes, has_ended);
  }

  // For the whole block: ends the phase, and makes all of its writes visible. The wait is for
  // warps that are running and wait for nothing, so it needs no deadline.
  __device__ void finish_and_wait() {
    finish(false);
    __syncthreads();
    if (threadIdx.x == 0) {
      while (load_acquire_gpu(&phase_->done) < total_) __nanosleep(32);
    }
    __syncthreads();
  }

 private:
  __device__ void draw() {
    if (lane_idx() == 0) drawn_ = atomicAdd(&phase_->next, 1u);
    has_drawn_ = true;
  }

  Phase* phase_;
  uint32_t total_, drawn_ = 0, num_taken_ = 0;
  bool has_drawn_ = false;
};

// How many items make one task: at most `most`, and fewer where warps would be left idle.
__device__ inline int items_per_task(int64_t num_items, int most, int num_blocks = gridDim.x) {
  const int64_t share = num_items / (2 * num_blocks * kNumWarps);
  return max(1, static_cast<int>(min(share, static_cast<int64_t>(most))));
}

// For one warp: tells every rank, this one too, that all that the warp has written or acquired
// is ready. The flag lies in the reader's memory and has this one writer.
__device__ inline void signal_all(const Channel& channel, FlagArray flags, uint64_t sequence) {
  __syncwarp();
#pragma unroll 1
  for (int r = lane_idx(); r < channel.num_ranks; r += 32) {
    store_release_system(channel.control(r)->*flags + channel.rank, sequence);
  }
}

// For one thread.
__device__ inline void post(MissingRanks* flag, uint64_t sequence, const RankSet& missing) {
  flag->missing = missing;
  store_release_system(&flag->from_sequence, sequence);
}

// For one warp: ends operation `sequence` and all later ones, on every rank. The host is told
// first, because a store to a rank whose host is lost can fault, which ends the kernel.
__device__ inline void give_up(const Channel& channel, uint64_t sequence, const RankSet& missing) {
  bool first = false;
  if (lane_idx() == 0) first = atomicExch(&channel.own()->gave_up, 1u) == 0;
  if (first) {
    post(&channel.mailbox->abort_flag, sequence, missing);
    fence_system();
  }
  __syncwarp();
  if (!__shfl_sync(kAllLanes, first, 0)) return;
#pragma unroll 1
  for (int r = lane_idx(); r < channel.num_ranks; r += 32) {
    post(&channel.control(r)->abort_flags[channel.rank], sequence, missing);
  }
  __syncwarp();
}

// For the whole block, where NCCL has brought the operation's input. The host aborts that only
// after it has told the kernels, and an aborted message holds anything.
__device__ inline void give_up_if_aborted(const Channel& channel, uint64_t sequence) {
  if (warp_idx() == 0) {
    const bool abort = lane_idx() == 0 && load_relaxed_system(&channel.mailbox->host_abort);
    if (__any_sync(kAllLanes, abort)) give_up(channel, sequence, only(channel.rank));
  }
  __syncthreads();
}

// For one warp: waits until every rank has signalled `flags` in this operation, which makes what
// they published visible. False if the deadline passes, a rank gives up or the host aborts.
__device__ inline bool wait_for_all(const Channel& channel, FlagArray flags, uint64_t sequence) {
  constexpr int kEagerPolls = 1024;  // then start the deadline, poll slowly and ask the host too
  // Reads of host memory are slow, and hold up other SMs' reads of GPU memory.
  constexpr int kPollsPerHostRead = 1024;
  Control* own = channel.own();
  // Only the leader waits for headers, but every block waits for data.
  const bool counts =
      lane_idx() == channel.rank % 32 && (blockIdx.x == 0 || flags != &Control::data_flags);
  bool own_is_late = true;  // this rank's other blocks are still sending
  int64_t sent_at = 0;
  uint64_t start = 0;
  for (int polls = 0;;) {
    if (counts && own_is_late) sent_at = now_ns();
    own_is_late = false;
    int64_t waited = 0;
    if (polls >= kEagerPolls) {
      // The clock is read first, so a rank is only blamed for being absent after the deadline.
      const uint64_t now = __shfl_sync(kAllLanes, now_ns(), 0);
      if (start == 0) start = now;
      waited = now - start;
    }
    RankSet missing = {};
    bool any_missing = false;
    int aborter = -1;
#pragma unroll
    for (int w = 0; w < kMaxRanks / 32; ++w) {
      if (32 * w >= channel.num_ranks) continue;
      const int r = 32 * w + lane_idx();
      bool late = false, ended = false;
      if (r < channel.num_ranks) {
        const uint64_t from = load_relaxed_system(&own->abort_flags[r].from_sequence);
        late = load_acquire_system(own->*flags + r) < sequence;
        ended = from != 0 && from <= sequence;
      }
      missing.words[w] = __ballot_sync(kAllLanes, late);
      any_missing |= missing.words[w] != 0;
      own_is_late |= late && r == channel.rank;
      if (const uint32_t lanes = __ballot_sync(kAllLanes, ended)) {
        aborter = 32 * w + __ffs(lanes) - 1;
      }
    }
    __syncwarp();
    if (aborter >= 0) {
      load_acquire_system(&own->abort_flags[aborter].from_sequence);
      missing = own->abort_flags[aborter].missing;
    } else if (!any_missing) {
      if (counts && polls > 0) add_to_counter(channel, &Counters::wait_ns, now_ns() - sent_at);
      return true;
    } else if (polls < kEagerPolls) {
      ++polls;
      continue;
    } else if (waited < static_cast<int64_t>(channel.timeout_ns)) {
      __nanosleep(500);
      if (++polls < kEagerPolls + kPollsPerHostRead) continue;
      polls = kEagerPolls;
      if (counts)
        post(&channel.mailbox->stall, sequence, missing);  // for transport/group/deadlock.py
      const bool abort = lane_idx() == 0 && load_acquire_system(&channel.mailbox->host_abort);
      if (!__any_sync(kAllLanes, abort)) continue;
      missing = only(channel.rank);
    }
    give_up(channel, sequence, missing);
    return false;
  }
}

// The same, for the whole block.
__device__ inline bool block_wait_for_all(const Channel& channel, FlagArray flags,
                                          uint64_t sequence) {
  __syncthreads();
  return __syncthreads_and(warp_idx() != 0 || wait_for_all(channel, flags, sequence));
}

}  // namespace ep
