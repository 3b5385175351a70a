// Work in groups that are published one by one, so that their readers need not wait for the rest.
#pragma once

#include "../common/probe.cuh"
#include "../common/rows.cuh"
#include "../common/sync.cuh"

namespace ep {

// Items [first, first + count) of a group, or one of the extra tasks that open group 0.
struct Task {
  int group, first, count;
  int extra;  // its number, or negative
};

// One warp's share of a phase whose tasks are numbered group by group. All lanes call everything.
class GroupedWork {
 public:
  GroupedWork() = default;

  // Lane g brings group g's number of items, and how many of them make a task. An empty group has a
  // task too, so that some warp is the one to finish it.
  __device__ GroupedWork(Phase* phase, int num_groups, int num_items, int batch, int num_extra = 0)
      : num_items_(num_items), batch_(batch), num_extra_(lane_idx() == 0 ? num_extra : 0) {
    num_tasks_ = lane_idx() < num_groups ? max(ceil_div(num_items, batch), 1) + num_extra_ : 0;
    end_ = inclusive_sum(num_tasks_);
    work_ = WorkCounter(phase, total());
  }

  __device__ int total() const { return __shfl_sync(kAllLanes, end_, 31); }

  // The task that `next` would give.
  __device__ bool peek(Task& task) {
    int number;
    if (!work_.peek(number)) return false;
    const int group = __popc(__ballot_sync(kAllLanes, number >= end_));
    const auto of_group = [group](int value) { return __shfl_sync(kAllLanes, value, group); };
    const int nth = number - of_group(end_ - num_tasks_), own = nth - of_group(num_extra_);
    const int batch = of_group(batch_), first = own * batch;
    task = {group, first, min(batch, of_group(num_items_) - first), own < 0 ? nth : -1};
    return true;
  }

  __device__ bool next(Task& task, bool draws_ahead) {
    if (!peek(task)) return false;
    int number;
    work_.next(number, draws_ahead);
    num_unreported_ = task.group == group_ ? num_unreported_ + 1 : 1;
    group_ = task.group;
    return true;
  }

  // Whether the task that this warp has just done was its last in that group.
  __device__ bool leaves_group() {
    Task task;
    return !peek(task) || task.group != group_;
  }

  // As WorkCounter::finish, for this warp's tasks so far in its last group. `done` has a counter
  // per group.
  __device__ bool finish_group(uint32_t* done, bool system) {
    const int total = __shfl_sync(kAllLanes, num_tasks_, group_);
    const int count = num_unreported_;
    num_unreported_ = 0;
    return count_done(done + group_, count, total, system);
  }

  __device__ bool finish(bool system) { return work_.finish(system); }
  __device__ bool has_ended() const { return work_.has_ended(); }

 private:
  WorkCounter work_;
  int num_items_, batch_, num_extra_, num_tasks_, end_;  // of this lane's group
  int group_ = -1, num_unreported_ = 0;
};

// Publishing costs each warp a few microseconds per group, which a short transfer cannot regain.
// Spare blocks make the sending short, and must not read between their tasks.
__device__ inline bool pays_to_slice(const Channel& channel, int64_t bytes_to_send) {
  constexpr int64_t kLeastBytesPerWarp = 96 * 1024;
  return channel.num_ranks > 1 && channel.num_spare_blocks == 0 &&
         bytes_to_send >= kLeastBytesPerWarp * gridDim.x * kNumWarps;
}

// For the warp that has finished a group of the send phase: tells every rank, as signal_all does.
__device__ inline void signal_group(const Channel& channel, int group, uint64_t sequence) {
  __syncwarp();
#pragma unroll 1
  for (int r = lane_idx(); r < channel.num_ranks; r += 32) {
    store_release_system(&channel.control(r)->group_flags[group][channel.rank], sequence);
  }
}

// For one warp: does its share of the send phase, and publishes that phase.
//
// Groups before `num_published` are published too, and then the warp also does up to `num_reads` of
// the `reader`'s tasks after each of its own. It first reports all that it has done, and draws
// nothing meanwhile, or the other ranks would wait for that.
template <typename Send, typename Reader>
__device__ void send_and_read(const Channel& channel, uint64_t sequence, Buffer& buffer,
                              GroupedWork& work, int num_published, Send send, Reader& reader,
                              int num_reads) {
  const bool is_sliced = num_published > 0;
  for (bool is_sending = true; is_sending;) {
    Task task;
    if ((is_sending = work.next(task, !is_sliced))) {
      delay_at_random(channel.probe.max_delay_ns);
      send(task);
    }
    bool reads = is_sending && is_sliced && num_reads > 0 && reader.is_ready();
    if (is_sending && task.group < num_published && (reads || work.leaves_group())) {
      buffer.drain();
      if (work.finish_group(channel.own()->progress.sent, true)) {
        signal_group(channel, task.group, sequence);
      }
    }
    if (reads || !is_sending) {
      buffer.drain();
      if (work.finish(channel.num_ranks > 1)) signal_all(channel, &Control::data_flags, sequence);
    }
    // With no send left, a warp reads until the phase has ended, which needs only running warps
    // that wait for nothing. It stops then, because the rest of its block waits for it.
#pragma unroll 1
    for (int left = is_sending ? reads * num_reads : is_sliced; left > 0; left -= is_sending) {
      if (!reads && work.has_ended()) break;
      if (reads || reader.is_ready()) {
        reader.read();
      } else if (is_sending) {
        break;
      } else {
        __nanosleep(256);
      }
      reads = false;
    }
  }
}

// What one warp knows of the groups that all ranks have sent. No rank has to publish its groups,
// and nothing waits for one: what is not read early is read behind data_flags.
class SentGroups {
 public:
  __device__ SentGroups(const Channel& channel, uint64_t sequence)
      : channel_(channel), sequence_(sequence) {}

  // Whether every group up to `last` is visible, also to bulk loads.
  __device__ bool include(int last, const Buffer& buffer) {
    const Control* own = channel_.own();
    for (; num_visible_ <= last; ++num_visible_) {
      bool is_late = false;
#pragma unroll 1
      for (int r = lane_idx(); r < channel_.num_ranks; r += 32) {
        is_late |= load_acquire_system(&own->group_flags[num_visible_][r]) < sequence_ &&
                   load_acquire_system(&own->data_flags[r]) < sequence_;
      }
      __syncwarp();
      if (__any_sync(kAllLanes, is_late)) return false;
      buffer.acquire();
    }
    return true;
  }

 private:
  const Channel& channel_;
  const uint64_t sequence_;
  int num_visible_ = 0;
};

// Where a group of experts begins. Groups past the last expert are empty.
__device__ inline int first_row_of_group(const Plan& plan, int group) {
  const int size = experts_per_group(plan.num_local_experts);
  const int before = min(group * size, plan.num_local_experts);
  return before > 0 ? plan.segments[before - 1].padded_end : 0;
}

}  // namespace ep
