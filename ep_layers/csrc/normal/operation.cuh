// How every normal-mode operation opens and closes.
//
// To open, the first block to arrive (the leader) stores this rank's header in every rank's
// control block and waits for theirs. A rank publishes header s only once its operation s-1 has
// ended, so all headers together also say that no rank still uses any window. Every rank draws the
// same verdict from the same headers. The other blocks wait for the leader's verdict.
#pragma once

#include "../common/headers.cuh"
#include "../common/rows.cuh"

namespace ep {

// A spare block waits for other ranks no longer than a GEMM would keep its SM.
constexpr uint64_t kSpareWaitNs = 4'000'000;

// For the whole block.
__device__ inline bool elect_leader(const Channel& channel) {
  return __syncthreads_or(threadIdx.x == 0 && !is_spare_block(channel) &&
                          atomicAdd(&channel.own()->progress.open.next, 1u) == 0);
}

// For the leader. word_of() gives warp 0 this rank's header. header_flags publishes the header and
// all that this block has written or acquired.
template <typename WordOf>
__device__ Verdict exchange_headers(const Channel& channel, uint64_t sequence, WordOf word_of) {
  __syncthreads();
  // After giving up, peers may be many operations behind, and still reading this slot.
  if (warp_idx() == 0 && !channel.own()->gave_up) {
    const uint4 word = word_of();
    for (int r = 0; r < channel.num_ranks; ++r) store_header(channel, r, sequence, word);
    signal_all(channel, &Control::header_flags, sequence);
  }
  if (!block_wait_for_all(channel, &Control::header_flags, sequence)) return kPeerMissing;
  return judge_headers(channel, sequence);
}

// For the leader: lets the other blocks go on, and tells the host.
__device__ inline void announce(const Operation& op, uint64_t sequence, Verdict verdict) {
  __syncthreads();
  if (threadIdx.x == 0) store_release_gpu(&op.channel.own()->progress.verdict, verdict);
  if (warp_idx() == 0) tell_host(op, sequence, verdict);
}

// For the whole block. The leader is running, and its own wait has a deadline. A spare block may
// have come before any leader, and gives up soon.
__device__ inline bool may_proceed(const Channel& channel) {
  uint32_t verdict = kUndecided;
  if (threadIdx.x == 0) {
    const uint64_t deadline = is_spare_block(channel) ? now_ns() + kSpareWaitNs : 0;
    while ((verdict = load_acquire_gpu(&channel.own()->progress.verdict)) == kUndecided) {
      if (deadline && now_ns() > deadline) break;
      __nanosleep(32);
    }
  }
  return __syncthreads_or(verdict == kProceed);
}

// For the whole block: opens an operation on a saved plan. `is_relayed`: the network brought its
// input.
__device__ inline bool open_on_plan(const Operation& op, uint64_t sequence,
                                    bool is_relayed = false) {
  if (elect_leader(op.channel)) {
    if (is_relayed) give_up_if_aborted(op.channel, sequence);
    announce(op, sequence,
             exchange_headers(op.channel, sequence, [&] { return header_word_on_plan(op); }));
  }
  return may_proceed(op.channel);
}

// A dispatch's second launch publishes a second header, which says whether the host had memory for
// the rows. It borrows the slot of operation s+2. No rank stores that operation's header before it
// has seen every header of s+1, which a peer publishes only after it has read these.
constexpr int kSecondSlot = 2;

// For the whole block. True in the one block that has published the header.
__device__ inline bool publish_second_header(const Operation& op, uint64_t sequence) {
  const Channel& channel = op.channel;
  if (!elect_leader(channel)) return false;
  if (warp_idx() == 0 && !channel.own()->gave_up) {
    const uint4 word = reinterpret_cast<const uint4*>(&op.header)[lane_idx()];
    for (int r = 0; r < channel.num_ranks; ++r) {
      store_header(channel, r, sequence + kSecondSlot, word);
    }
    signal_all(channel, &Control::second_flags, sequence);
  }
  return true;
}

// For that block, after its share of the rows, so that no row waits for another rank's host.
__device__ inline void judge_second_headers(const Operation& op, uint64_t sequence) {
  if (!block_wait_for_all(op.channel, &Control::second_flags, sequence)) return;
  const Verdict verdict = judge_headers(op.channel, sequence + kSecondSlot);
  if (warp_idx() == 0) tell_host(op, sequence + kSecondSlot, verdict);
}

// For the whole grid, first of all.
__device__ inline void start_timeline(const Channel& channel) {
  if (channel.probe.timeline && grid_thread() == 0) channel.probe.timeline->began = now_ns();
}

// For the whole block, last of all. Counting on the device lets CUDA graphs replay. Whatever has
// become of the operation, it sets all the flags in `landed`, so that no GEMM waits for good.
__device__ inline void close_operation(const Channel& channel, uint64_t sequence,
                                       bool is_first_half = false, uint32_t* landed = nullptr) {
  Control* own = channel.own();
  __syncthreads();
  if (threadIdx.x != 0) return;
  fence_gpu();
  if (atomicAdd(&own->progress.num_exited, 1u) != gridDim.x - 1) return;
  fence_gpu();
  Progress& progress = own->progress;
  for (Phase* phase : {&progress.count, &progress.scan, &progress.open, &progress.send,
                       &progress.lists, &progress.receive}) {
    phase->next = phase->done = 0;
  }
  for (int group = 0; group < kNumGroups; ++group) {
    progress.sent[group] = progress.received[group] = 0;
  }
  for (int i = 0; landed && i <= kNumGroups; ++i) store_relaxed_gpu(landed + i, 1);
  own->is_half_done = is_first_half && progress.verdict == kProceed;
  progress.verdict = kUndecided;
  progress.first_bad_route = progress.num_exited = 0;
  own->sequence = sequence;
  stop_clock(channel);
  if (channel.probe.timeline) channel.probe.timeline->ended = now_ns();
}

}  // namespace ep
