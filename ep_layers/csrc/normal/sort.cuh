// The sender's half of a plan: a stable counting sort of its routes.
//
// Routes are cut into chunks, one warp to a chunk, and sorted by three keys at once: by expert,
// which gives a route's row; by destination, which gives its place in the published list; and, for
// a token's first route to a rank, by destination again, which numbers the visits.
#pragma once

#include "../common/sync.cuh"
#include "../kernels.cuh"

namespace ep {

class RouteSorter {
 public:
  __device__ RouteSorter(const Operation& op, const Routing& routing, uint64_t sequence)
      : op_(op), routing_(routing), own_(op.channel.own()), counts_(own_->counts[sequence % 2]) {
    constexpr int kRoutesPerChunk = 128;
    num_experts_ = op.header.num_experts;
    num_bins_ = num_experts_ + 2 * op.channel.num_ranks;
    num_routes_ = op.header.refusal ? 0 : op.plan.num_tokens * op.plan.top_k;
    const int most =
        min(Control::kHistogramSize / num_bins_, static_cast<int>(gridDim.x) * kNumWarps);
    num_chunks_ = max(1, min(ceil_div(num_routes_, kRoutesPerChunk), most));
    chunk_routes_ = 32 * ceil_div(ceil_div(num_routes_, 32), num_chunks_);
  }

  __device__ int num_chunks() const { return num_chunks_; }

  // For the whole block. Afterwards the totals are known, and each counter holds the number of
  // its bin's routes in earlier chunks.
  __device__ void count() const {
    WorkCounter chunks(&own_->progress.count, num_chunks_);
    for (int chunk; chunks.next(chunk);) count_chunk(chunk);
    chunks.finish_and_wait();
    WorkCounter bins(&own_->progress.scan, num_bins_);
    for (int bin; bins.next(bin);) scan_bin(bin);
    bins.finish_and_wait();
  }

  // For the leader, before it publishes its header.
  __device__ void find_list_starts() const {
    const int num_ranks = op_.channel.num_ranks;
    if (threadIdx.x > num_ranks) return;
    int routes = 0, visits = 0;
    for (int turn = 0; turn < threadIdx.x; ++turn) {
      routes += counts_.totals[num_experts_ + turn];
      visits += counts_.totals[num_experts_ + num_ranks + turn];
    }
    counts_.route_start[threadIdx.x] = routes;
    counts_.visit_start[threadIdx.x] = visits;
  }

  __device__ void report_bad_id(Header& header) const {
    if (const uint32_t complement = own_->progress.first_bad_route) {
      header.bad_token = ~complement / op_.plan.top_k;
      header.bad_id = id_of(header.bad_token, ~complement % op_.plan.top_k);
    }
  }

  // For one warp, once the verdict is in: writes a chunk's part of the lists and of Plan::terms.
  __device__ void place_chunk(int chunk) const {
    const Channel& channel = op_.channel;
    auto* routes =
        reinterpret_cast<SentRoute*>(channel.window(channel.rank) + op_.header.lists_offset);
    int* first_routes = reinterpret_cast<int*>(routes + num_routes_);
    for_each_route(chunk, [&](int id, const Keys& keys) {
      // Only this warp uses the chunk's counts, in the order of its routes.
      int places[kNumKeys];
#pragma unroll
      for (int i = 0; i < kNumKeys; ++i) {
        places[i] = keys.bins[i] < 0 ? 0 : *counter(keys.bins[i], chunk);
      }
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kNumKeys; ++i) {
        const uint32_t same = __match_any_sync(kAllLanes, keys.bins[i]);
        places[i] += __popc(same & ((1u << lane_idx()) - 1));
        const bool is_last = same >> lane_idx() == 1;
        if (keys.bins[i] >= 0 && is_last) *counter(keys.bins[i], chunk) = places[i] + 1;
      }
      __syncwarp();
      if (id >= num_routes_) return;

      int term = kNoRoute;
      if (const int expert = keys.bins[kByExpert]; expert >= 0) {
        const int turn = keys.bins[kByRank] - num_experts_;
        const int top_k = op_.plan.top_k, token = id / top_k;
        const int2 pair = routing_.records.words ? routing_.records.pair(token, id % top_k, top_k)
                                                 : int2{own_->first_row[expert] + places[kByExpert],
                                                        __float_as_int(routing_.weights[id])};
        const int row = pair.x, route = counts_.route_start[turn] + places[kByRank];
        routes[route] = {row, id, __int_as_float(pair.y), token};
        term = kInEarlierSlot;
        if (keys.bins[kByVisit] >= 0) {
          const int visit = counts_.visit_start[turn] + places[kByVisit];
          first_routes[visit] = route;
          term = kFirstSlot - visit;
        }
        if (turn == channel.num_ranks - 1) term = row;  // own rows need no slot
      }
      op_.plan.terms[id] = term;
    });
  }

 private:
  enum Key { kByExpert, kByRank, kByVisit, kNumKeys };
  struct Keys {
    int bins[kNumKeys];  // -1: not in this sort
    bool is_bad;
  };

  __device__ int* counter(int bin, int chunk) const {
    return &own_->histogram[bin * num_chunks_ + chunk];
  }

  __device__ int64_t id_of(int token, int k) const {
    if (routing_.records.words) return routing_.records.places(token)[k];
    return routing_.id(token * op_.plan.top_k + k);
  }

  __device__ Keys keys_of(int route) const {
    if (route >= num_routes_) return {{-1, -1, -1}, false};
    const int token = route / op_.plan.top_k, k = route % op_.plan.top_k;
    const int64_t id = id_of(token, k);
    if (id < 0 || id >= num_experts_) return {{-1, -1, -1}, id != -1};
    const int expert = id, num_local = op_.plan.num_local_experts, rank = expert / num_local;
    bool is_first = true;
    for (int other = 0; other < k && is_first; ++other) {
      is_first = static_cast<uint64_t>(id_of(token, other)) - rank * num_local >= num_local;
    }
    const int num_ranks = op_.channel.num_ranks;
    const int bin = num_experts_ + turn_of(rank, op_.channel.rank, num_ranks);
    return {{expert, bin, is_first ? bin + num_ranks : -1}, false};
  }

  // All lanes call `body` together, past the last route too.
  template <typename Body>
  __device__ void for_each_route(int chunk, Body body) const {
    const int64_t begin = int64_t{chunk} * chunk_routes_;
    const int64_t end = min(begin + chunk_routes_, int64_t{num_routes_});
    for (int64_t first = begin; first < end; first += 32) {
      const int route = first + lane_idx();
      body(route, keys_of(route));
    }
  }

  __device__ void count_chunk(int chunk) const {
    for (int bin = lane_idx(); bin < num_bins_; bin += 32) *counter(bin, chunk) = 0;
    __syncwarp();
    for_each_route(chunk, [&](int route, const Keys& keys) {
      if (keys.is_bad) atomicMax(&own_->progress.first_bad_route, ~static_cast<uint32_t>(route));
#pragma unroll
      for (const int bin : keys.bins) {
        const uint32_t same = __match_any_sync(kAllLanes, bin);
        if (bin >= 0 && same >> lane_idx() == 1) atomicAdd(counter(bin, chunk), __popc(same));
      }
    });
  }

  __device__ void scan_bin(int bin) const {
    constexpr int kPerLane = 8;
    int total = 0;
    for (int first = 0; first < num_chunks_; first += 32 * kPerLane) {
      const int mine = first + lane_idx() * kPerLane;
      int values[kPerLane], sum = 0;
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) {
        sum += values[i] = mine + i < num_chunks_ ? *counter(bin, mine + i) : 0;
      }
      const int through_me = total + inclusive_sum(sum);
      int before = through_me - sum;
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) {
        if (mine + i < num_chunks_) *counter(bin, mine + i) = before;
        before += values[i];
      }
      total = __shfl_sync(kAllLanes, through_me, 31);
    }
    if (lane_idx() == 0) counts_.totals[bin] = total;
  }

  const Operation& op_;
  const Routing& routing_;
  Control* own_;
  Counts& counts_;
  int num_experts_, num_bins_, num_routes_, num_chunks_, chunk_routes_;
};

}  // namespace ep
