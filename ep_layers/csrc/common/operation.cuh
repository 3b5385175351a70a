// How every operation opens and closes.
//
// To open, the first block to arrive (the leader) stores this rank's header in every rank's
// control block and waits for theirs. A rank publishes header s only once its operation s-1 has
// ended, so all headers together also say that no rank still uses any window. Every rank draws the
// same verdict from the same headers. The other blocks wait for the leader's verdict.
#pragma once

#include "sync.cuh"

namespace ep {

// For the whole block.
__device__ inline bool elect_leader(const Channel& channel) {
  return __syncthreads_or(threadIdx.x == 0 &&
                          atomicAdd(&channel.own()->progress.open.next, 1u) == 0);
}

// For the leader. `complete` adds to a copy of the host's header what only the device knows.
// header_flags publishes the header and all that this block has written or acquired.
template <typename Complete>
__device__ Verdict exchange_headers(const Operation& op, uint64_t sequence, Complete complete) {
  __shared__ Header header;
  const Channel& channel = op.channel;
  __syncthreads();
  if (warp_idx() == 0) {
    uint4* words = reinterpret_cast<uint4*>(&header);
    words[lane_idx()] = reinterpret_cast<const uint4*>(&op.header)[lane_idx()];
    __syncwarp();
    if (lane_idx() == 0) complete(header);
    __syncwarp();
    // After giving up, peers may be many operations behind, and still reading this slot.
    if (!channel.own()->gave_up) {
      for (int r = 0; r < channel.num_ranks; ++r) {
        Header* slot = &channel.control(r)->headers[sequence % 2][channel.rank];
        reinterpret_cast<uint4*>(slot)[lane_idx()] = words[lane_idx()];
      }
      signal_all(channel, &Control::header_flags, sequence);
    }
  }
  if (!block_wait_for_all(channel, &Control::header_flags, sequence)) return kPeerMissing;

  bool failed = false, too_small = false;
  if (threadIdx.x < channel.num_ranks) {
    const Header& other = channel.own()->headers[sequence % 2][threadIdx.x];
    for (int i = 0; i < Header::kNumAgreed; ++i) {
      failed |= reinterpret_cast<const int64_t*>(&other)[i] !=
                reinterpret_cast<const int64_t*>(&header)[i];
    }
    failed |= other.refusal || other.failed_plan || other.bad_token >= 0;
    too_small = other.window_bytes > channel.own()->window.bytes;
  }
  if (__syncthreads_or(failed)) return kFailed;
  return __syncthreads_or(too_small) ? kGrowWindow : kProceed;
}

// For the leader: lets the other blocks go on, and tells the host what it needs.
__device__ inline void announce(const Operation& op, uint64_t sequence, Verdict verdict) {
  const Channel& channel = op.channel;
  const Header* headers = channel.own()->headers[sequence % 2];
  Mailbox* mailbox = channel.mailbox;
  __syncthreads();
  if (threadIdx.x == 0) store_release_gpu(&channel.own()->progress.verdict, verdict);
  if (warp_idx() != 0) return;

  if (verdict == kFailed) {  // only the first error is kept; the host makes its message
    const bool kept = lane_idx() == 0 && load_acquire_system(&mailbox->has_fault);
    if (!__any_sync(kAllLanes, kept)) {
      for (int r = 0; r < channel.num_ranks; ++r) {
        reinterpret_cast<uint4*>(&mailbox->fault[r])[lane_idx()] =
            reinterpret_cast<const uint4*>(&headers[r])[lane_idx()];
      }
      __syncwarp();
      if (lane_idx() == 0) store_release_system(&mailbox->has_fault, 1);
    }
  }
  if (op.report_id == 0) return;
  int64_t window_bytes = 0, slots = 0, routes = 0;
  for (int r = lane_idx(); r < channel.num_ranks; r += 32) {
    const Header& header = headers[r];
    window_bytes = max(window_bytes, header.window_bytes);
    slots = max(slots, header.num_tokens * min(header.top_k, int64_t{channel.num_ranks - 1}));
    routes = max(routes, header.num_tokens * header.top_k);
  }
  for (int step = 16; step > 0; step /= 2) {
    window_bytes = max(window_bytes, __shfl_xor_sync(kAllLanes, window_bytes, step));
    slots = max(slots, __shfl_xor_sync(kAllLanes, slots, step));
    routes = max(routes, __shfl_xor_sync(kAllLanes, routes, step));
  }
  if (lane_idx() == 0) {
    Report& report = mailbox->report;
    report.verdict = verdict;
    report.max_window_bytes = window_bytes;
    report.max_slots = slots;
    report.max_routes = routes;
    store_release_system(&report.id, op.report_id);
  }
}

// For the whole block. The leader is running, and its own wait has a deadline.
__device__ inline bool may_proceed(const Channel& channel) {
  uint32_t verdict = kUndecided;
  if (threadIdx.x == 0) {
    while ((verdict = load_acquire_gpu(&channel.own()->progress.verdict)) == kUndecided) {
      __nanosleep(32);
    }
  }
  return __syncthreads_or(verdict == kProceed);
}

// For the whole block: opens an operation on a saved plan.
__device__ inline bool open_on_plan(const Operation& op, uint64_t sequence) {
  if (elect_leader(op.channel)) {
    const Verdict verdict = exchange_headers(op, sequence, [&](Header& header) {
      if (op.plan.state == nullptr) return;  // the call was refused for having no plan
      header.plan = op.plan.state->number;
      header.failed_plan = op.plan.state->failed;
    });
    announce(op, sequence, verdict);
  }
  return may_proceed(op.channel);
}

// For the whole block, last of all. Counting on the device lets CUDA graphs replay.
__device__ inline void close_operation(const Channel& channel, uint64_t sequence) {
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
  progress.verdict = kUndecided;
  progress.first_bad_route = progress.num_exited = 0;
  own->sequence = sequence;
}

}  // namespace ep
