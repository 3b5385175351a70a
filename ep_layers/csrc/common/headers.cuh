// Every operation carries a header from every rank to every rank, and all draw the same verdict.
#pragma once

#include "sync.cuh"

namespace ep {

// For one warp of a block: each lane's part of this rank's header. `complete` adds to the host's
// header what only the device knows.
template <typename Complete>
__device__ uint4 header_word(const Operation& op, Complete complete) {
  __shared__ Header header;
  uint4* words = reinterpret_cast<uint4*>(&header);
  words[lane_idx()] = reinterpret_cast<const uint4*>(&op.header)[lane_idx()];
  __syncwarp();
  if (lane_idx() == 0) complete(header);
  __syncwarp();
  return words[lane_idx()];
}

__device__ inline void name_plan(const Plan& plan, Header& header) {
  if (plan.state == nullptr) return;  // the call was refused for having no plan
  const PlanState state = *plan.state;
  header.plan = state.number;
  header.failed_plan = state.failed;
}

__device__ inline uint4 header_word_on_plan(const Operation& op) {
  return header_word(op, [&](Header& header) { name_plan(op.plan, header); });
}

__device__ inline Header* header_for(const Channel& channel, int target, uint64_t sequence) {
  return &channel.control(target)->headers[sequence % kNumSlots][channel.rank];
}

// For one warp.
__device__ inline void store_header(const Channel& channel, int target, uint64_t sequence,
                                    uint4 word) {
  reinterpret_cast<uint4*>(header_for(channel, target, sequence))[lane_idx()] = word;
}

// For the whole block, once all headers are visible. Its last threads do the loading.
__device__ inline Verdict judge_headers(const Channel& channel, uint64_t sequence) {
  const Header* headers = channel.headers(sequence);
  bool failed = false, too_small = false;
  if (const int rank = kNumThreads - 1 - threadIdx.x; rank < channel.num_ranks) {
    const Header& header = headers[rank];
#pragma unroll
    for (int i = 0; i < Header::kNumAgreed; ++i) {
      failed |= reinterpret_cast<const int64_t*>(&header)[i] !=
                reinterpret_cast<const int64_t*>(headers)[i];
    }
    failed |= (header.refusal != 0) | (header.failed_plan != 0) | (header.bad_token >= 0);
    too_small = header.window_bytes > channel.own()->window.bytes;
  }
  if (!__syncthreads_or(failed || too_small)) return kProceed;
  return __syncthreads_or(failed) ? kFailed : kGrowWindow;
}

// For one warp: keeps the headers of the first operation that fails, from which the host makes its
// message, and gives a waiting host its report.
__device__ inline void tell_host(const Operation& op, uint64_t sequence, Verdict verdict) {
  const Channel& channel = op.channel;
  const Header* headers = channel.headers(sequence);
  Mailbox* mailbox = channel.mailbox;
  if (verdict == kFailed) {
    bool unraised = false;  // a negative refusal has been raised by its rank already
    for (int r = lane_idx(); r < channel.num_ranks; r += 32) unraised |= headers[r].refusal >= 0;
    const bool kept = lane_idx() == 0 && load_acquire_system(&mailbox->has_error);
    if (__any_sync(kAllLanes, unraised) && !__any_sync(kAllLanes, kept)) {
      for (int r = 0; r < channel.num_ranks; ++r) {
        reinterpret_cast<uint4*>(&mailbox->error_headers[r])[lane_idx()] =
            reinterpret_cast<const uint4*>(&headers[r])[lane_idx()];
      }
      __syncwarp();
      if (lane_idx() == 0) store_release_system(&mailbox->has_error, 1);
    }
  }
  if (op.report_id == 0) return;
  const auto largest = [&](auto value_of) {
    int64_t value = 0;
    for (int r = lane_idx(); r < channel.num_ranks; r += 32)
      value = max(value, value_of(headers[r]));
    for (int step = 16; step > 0; step /= 2) {
      value = max(value, __shfl_xor_sync(kAllLanes, value, step));
    }
    return value;
  };
  const int64_t num_peers = channel.num_ranks - 1;
  const int64_t window_bytes = largest([](const Header& h) { return h.window_bytes; });
  const int64_t tokens = largest([](const Header& h) { return h.num_tokens; });
  const int64_t slots =
      largest([&](const Header& h) { return h.num_tokens * min(h.top_k, num_peers); });
  const int64_t routes = largest([](const Header& h) { return h.num_tokens * h.top_k; });
  if (lane_idx() == 0) {
    Report& report = mailbox->report;
    report.verdict = verdict;
    report.max_window_bytes = window_bytes;
    report.max_tokens = tokens;
    report.max_slots = slots;
    report.max_routes = routes;
    store_release_system(&report.id, op.report_id);
  }
}

}  // namespace ep
