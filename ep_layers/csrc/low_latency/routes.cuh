// A low-latency plan. Each sender numbers its routes within their experts and pushes them, with its
// counts, beside the rows. Every receiving block then lays out the rows for itself, in shared
// memory.
#pragma once

#include "../kernels.cuh"
#include "exchange.cuh"

namespace ep {

__device__ inline PushedRoute* pushed_routes(const Operation& op, char* slot, int sender) {
  return reinterpret_cast<PushedRoute*>(slot + op.header.lists_offset) +
         sender * op.header.slot_tokens * op.plan.top_k;
}

__device__ inline int* pushed_counts(const Operation& op, char* slot, int sender) {
  return reinterpret_cast<int*>(pushed_routes(op, slot, op.channel.num_ranks)) +
         sender * kMaxPushedExperts;
}

// For one warp: pushes the routes, counts and header to `target`. `counts` is shared memory.
__device__ inline void push_routes(const DispatchArgs& args, const Slot& slot, int target,
                                   int* counts) {
  constexpr int kUnroll = 4;
  const Operation& op = args.op;
  const int num_experts = op.header.num_experts, lane = lane_idx();
  const int num_routes = op.header.refusal ? 0 : op.plan.num_tokens * op.plan.top_k;
  const bool usable = slot.is_usable(op.header);
  PushedRoute* routes = pushed_routes(op, slot.on(target), part_for(op.channel, target));
  uint32_t first_bad = UINT32_MAX;
  int last_place = 0;
#pragma unroll 1
  for (int expert = lane; expert < num_experts; expert += 32) counts[expert] = 0;
  __syncwarp();
  for (int first = 0; first < num_routes; first += 32 * kUnroll) {
    int64_t ids[kUnroll];
    float weights[kUnroll];
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      const int route = first + 32 * u + lane;
      ids[u] = route < num_routes ? args.routing.id(route) : kNoRoute;
      weights[u] = route < num_routes ? args.routing.weights[route] : 0.f;
    }
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      if (first + 32 * u >= num_routes) break;
      const uint32_t route = first + 32 * u + lane;
      const bool valid = ids[u] >= 0 && ids[u] < num_experts;
      if (!valid && ids[u] != kNoRoute) first_bad = min(first_bad, route);
      const int expert = valid ? ids[u] : kNoRoute;
      const uint32_t same = __match_any_sync(kAllLanes, expert);
      const int place = (valid ? counts[expert] : 0) + __popc(same & ((1u << lane) - 1));
      __syncwarp();
      if (valid && same >> lane == 1) counts[expert] = place + 1;
      if (valid) last_place = max(last_place, place);
      __syncwarp();
      if (usable && route < num_routes) routes[route] = {expert, place, weights[u]};
    }
  }
  if (usable) {
    int* pushed = pushed_counts(op, slot.on(target), part_for(op.channel, target));
#pragma unroll 1
    for (int expert = lane; expert < num_experts; expert += 32) pushed[expert] = counts[expert];
  }
  first_bad = __reduce_min_sync(kAllLanes, first_bad);
  const bool overflows =
      args.output.packing.room && __any_sync(kAllLanes, last_place >= op.header.slot_tokens);
  const uint4 word = header_word(op, [&](Header& header) {
    if (overflows) header.refusal = 1;  // an InvalidInput, whose message the host has left ready
    if (first_bad == UINT32_MAX) return;
    header.bad_token = first_bad / op.plan.top_k;
    header.bad_id = args.routing.id(first_bad);
  });
  store_header(op.channel, target, slot.sequence, word);
}

// One block's view of where this rank's rows go.
class RowLayout {
 public:
  static constexpr int kSharedWords = 2 * kMaxPushedExperts + kMaxRanks + 2;

  __device__ RowLayout(const DispatchArgs& args, const Slot& slot, int* shared)
      : args_(args),
        op_(args.op),
        slot_(slot),
        num_local_(op_.plan.num_local_experts),
        starts_(shared),
        ends_(shared + kMaxPushedExperts),
        tokens_(ends_ + kMaxPushedExperts),
        num_rows_(tokens_[kMaxRanks]),
        max_tokens_(tokens_[kMaxRanks + 1]) {}

  // For the whole block, before the headers are judged, so that the loads of both overlap.
  __device__ void load() const {
    const Channel& channel = op_.channel;
    if (const int sender = threadIdx.x - kNumThreads / 2;
        sender >= 0 && sender < channel.num_ranks) {
      tokens_[sender] = channel.headers(slot_.sequence)[sender].num_tokens;
    }
    if (!slot_.is_usable(op_.header)) return;
#pragma unroll 1
    for (int i = threadIdx.x; i < op_.header.num_experts; i += kNumThreads) {
      starts_[i] = count(i / num_local_, channel.rank * num_local_ + i % num_local_);
    }
  }

  // For the whole block: whether every rank has room for its rows.
  __device__ bool all_fit() const {
    bool fits = true;
    for (int target = warp_idx(); target < op_.channel.num_ranks; target += kNumWarps) {
      int64_t num_rows = 0;
      for (int local = lane_idx(); local < num_local_; local += 32) {
        int64_t total = 0;
        for (int sender = 0; sender < op_.channel.num_ranks; ++sender) {
          total += count(sender, target * num_local_ + local);
        }
        num_rows += round_up(total, int64_t{op_.plan.alignment});
      }
      num_rows = inclusive_sum(num_rows);
      if (lane_idx() == 31) {
        Header& header = op_.channel.headers(slot_.sequence)[target];
        if (blockIdx.x == 0) header.num_rows = num_rows;  // for the error message
        fits &= num_rows <= header.max_recv_rows;
      }
    }
    return __syncthreads_and(fits);
  }

  // For the whole block: turns the counts into starts. Block 0 also writes them into the plan.
  __device__ void scan() const {
    const int num_ranks = op_.channel.num_ranks;
    const Packing& packing = args_.output.packing;
    if (warp_idx() == 0) {
      int num_rows = 0;
#pragma unroll 1
      for (int first = 0; first < num_local_; first += 32) {
        const int local = first + lane_idx();
        int total = 0;
#pragma unroll 1
        for (int sender = 0; local < num_local_ && sender < num_ranks; ++sender) {
          total += starts_[sender * num_local_ + local];
        }
        const int padded = round_up<uint32_t>(total, op_.plan.alignment);
        const int padded_end = num_rows + inclusive_sum(padded);
        num_rows = __shfl_sync(kAllLanes, padded_end, 31);
        if (local >= num_local_) continue;
        const int start = packing.room ? local * packing.room : padded_end - padded;
        int row = start;
#pragma unroll 1
        for (int sender = 0; sender < num_ranks; ++sender) {
          int& entry = starts_[sender * num_local_ + local];
          const int count = entry;
          entry = row;
          if (packing.room && blockIdx.x == 0) {
            packing.ranges[local * num_ranks + sender] = int64_t{row - start} << 32 | count;
          }
          row += count;
        }
        ends_[local] = row;
        if (blockIdx.x != 0) continue;
        op_.plan.segments[local] = {row, padded_end};
        args_.routing.tokens_per_expert[local] = total;
        args_.routing.offsets[local] = packing.room ? total : padded_end;
        if (packing.totals) atomicAdd(&packing.totals[local], total);
        if (args_.routing.loads) add_relaxed_gpu(&args_.routing.loads[local], total);
      }
      if (lane_idx() == 0) num_rows_ = num_rows;
    } else if (threadIdx.x == 32) {
      int most = 0;
#pragma unroll 1
      for (int sender = 0; sender < num_ranks; ++sender) most = max(most, tokens_[sender]);
      max_tokens_ = most;
      if (blockIdx.x == 0) {
        *op_.plan.state = {static_cast<int64_t>(slot_.sequence), false, most * num_ranks};
      }
    }
    __syncthreads();
  }

  __device__ int num_visits() const { return max_tokens_ * op_.channel.num_ranks; }
  __device__ bool exists(VisitIndex visit) const { return visit.token < tokens_[visit.rank]; }
  __device__ Segment segment(int local) const {
    return {ends_[local], local + 1 < num_local_ ? starts_[local + 1] : num_rows_};
  }

  // For one warp: the row of each lane's route `k` of a visit, or kNoRoute. If `records`, also
  // writes them into the plan; `seen` then collects the ranks that the token's routes go to.
  __device__ int find_row(int index, int k, bool records, RankSet& seen) const {
    const Plan& plan = op_.plan;
    const int rank = op_.channel.rank;
    const VisitIndex visit(op_.channel, index);
    const int id = visit.token * plan.top_k + k;
    PushedRoute route = {kNoRoute};
    if (k < plan.top_k && exists(visit)) {
      const int4 bits = __ldcg(
          reinterpret_cast<const int4*>(pushed_routes(op_, slot_.on(rank), visit.rank) + id));
      memcpy(&route, &bits, sizeof(route));
    }
    const int target = route.expert < 0 ? -1 : route.expert / num_local_;
    const int row = target == rank
                        ? starts_[(visit.rank - rank) * num_local_ + route.expert] + route.place
                        : kNoRoute;
    if (!records) return row;
    if (k < plan.top_k) plan.route_rows[index * plan.top_k + k] = row;
    if (row >= 0) args_.output.weights[row] = route.weight;
    if (visit.rank != rank || !exists(visit)) return row;

    const bool is_first = is_first_to(target, seen, plan.top_k > 32, op_.channel.num_ranks);
    int term = row;
    if (target >= 0 && target != rank) {
      term = is_first
                 ? kFirstSlot - (target * static_cast<int>(op_.header.slot_tokens) + visit.token)
                 : kInEarlierSlot;
    }
    if (k < plan.top_k) plan.terms[id] = term;
    return row;
  }

 private:
  __device__ int count(int sender, int expert) const {
    return __ldcg(pushed_counts(op_, slot_.on(op_.channel.rank), sender) + expert);
  }

  const DispatchArgs& args_;
  const Operation& op_;
  Slot slot_;
  int num_local_;
  int* starts_;  // [R][E/R]: counts, and after scan() each sender's first row in each segment
  int* ends_;    // [E/R]
  int* tokens_;  // [R]
  int &num_rows_, &max_tokens_;
};

}  // namespace ep
