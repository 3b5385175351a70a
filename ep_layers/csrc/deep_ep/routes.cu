// Warp roles. All threads are alike, and stride over the elements of a result.
// Flags. None between ranks. In `unpack`, the block that draws the last ticket sums up the counts.
#include <algorithm>

#include "../common/ptx.cuh"
#include "../host.h"
#include "routes.h"

namespace ep::deep_ep {
namespace {

constexpr int kThreads = 256, kMaxBlocks = 256;

template <typename Body>
__device__ void for_each(int64_t count, Body body) {
  for (int64_t i = blockIdx.x * kThreads + threadIdx.x; i < count; i += gridDim.x * kThreads) {
    body(i);
  }
}

__device__ int64_t load(const Ids& ids, int64_t index) {
  return ids.are_int64 ? static_cast<int64_t*>(ids.data)[index]
                       : static_cast<int*>(ids.data)[index];
}

__device__ void store(const Ids& ids, int64_t index, int64_t id) {
  if (ids.are_int64) {
    static_cast<int64_t*>(ids.data)[index] = id;
  } else {
    static_cast<int*>(ids.data)[index] = id;
  }
}

// Whether one of a token's routes from `first_k` on goes to `rank`.
__device__ bool visits(const Sizes& sizes, const Ids& ids, int64_t token, int first_k, int rank) {
  const int64_t first = int64_t{rank} * sizes.num_local_experts;
  bool found = false;
  for (int k = first_k; k < sizes.top_k; ++k) {
    const int64_t id = load(ids, token * sizes.top_k + k);
    found |= id >= first && id < first + sizes.num_local_experts;
  }
  return found;
}

// For the whole block. `body` is given a function that adds one to a count. The first counts are
// gathered in shared memory, because atomics on a few global addresses take turns.
template <typename Body>
__device__ void with_histogram(int* counts, Body body) {
  constexpr int kNumShared = 1024;
  __shared__ int shared[kNumShared];
  for (int bin = threadIdx.x; bin < kNumShared; bin += kThreads) shared[bin] = 0;
  __syncthreads();
  body([&](int bin) {
    if (counts) atomicAdd(bin < kNumShared ? &shared[bin] : &counts[bin], 1);
  });
  __syncthreads();
  for (int bin = threadIdx.x; bin < kNumShared; bin += kThreads) {
    if (shared[bin]) atomicAdd(&counts[bin], shared[bin]);
  }
}

__global__ void count(const CountArgs args) {
  const Sizes& sizes = args.sizes;
  with_histogram(args.counts, [&](auto add) {
    for_each(int64_t{sizes.num_rows} * sizes.num_ranks, [&](int64_t i) {
      const int rank = i % sizes.num_ranks;
      const bool goes = visits(sizes, args.ids, i / sizes.num_ranks, 0, rank);
      args.in_rank[i] = goes;
      if (goes) add(rank);
    });
    for_each(int64_t{sizes.num_rows} * sizes.top_k, [&](int64_t i) {
      const int64_t id = load(args.ids, i);
      if (id >= 0 && id < sizes.num_ranks * sizes.num_local_experts) add(sizes.num_ranks + id);
    });
  });
}

__global__ void pack(const PackArgs args) {
  const Sizes& sizes = args.sizes;
  const int top_k = sizes.top_k, num_local = sizes.num_local_experts;
  if (args.tally) for_each(2 * num_local + sizes.num_ranks + 1, [&](int i) { args.tally[i] = 0; });
  for_each(int64_t{sizes.num_rows} * top_k, [&](int64_t i) {
    const int64_t token = i / top_k, id = load(args.ids, i);
    const int k = i % top_k;
    int* words = args.words + token * sizes.num_words;
    words[k] = id;
    words[top_k + k] = args.weights ? __float_as_int(args.weights[i]) : 0;
    int64_t first = id;
    if (id >= 0 && id < sizes.num_ranks * num_local) {
      const int rank = static_cast<int>(id) / num_local;
      first = visits(sizes, args.ids, token, k + 1, rank) ? kNoRoute : rank * num_local;
    }
    store(args.firsts, i, first);
  });
  const int num_others = sizes.num_words - 2 * top_k;
  const Scales& scales = args.scales;
  for_each(int64_t{sizes.num_rows} * num_others, [&](int64_t i) {
    const int64_t token = i / num_others;
    const int other = i % num_others, column = other - 2;
    int word = other == 0 ? sizes.rank : other == 1 ? token : 0;
    if (column >= 0 && column < sizes.num_scales) {
      word = scales.data[token * scales.row_stride + column * scales.column_stride];
    }
    args.words[token * sizes.num_words + 2 * top_k + other] = word;
  });
}

// For one warp, once the counts are complete.
__device__ void sum_counts(const UnpackArgs& args) {
  const int num_local = args.sizes.num_local_experts;
  int before = 0;
  for (int first = 0; first < num_local; first += 32) {
    const int local = first + lane_idx();
    const int count = local < num_local ? __ldcg(&args.tally[local]) : 0;
    const int end = before + inclusive_sum(round_up(count, args.alignment));
    before = __shfl_sync(kAllLanes, end, 31);
    if (local >= num_local) continue;
    args.tally[num_local + local] = end;
    if (args.totals) atomicAdd(&args.totals[local], count);
  }
}

__global__ void unpack(const UnpackArgs args) {
  const Sizes& sizes = args.sizes;
  const int top_k = sizes.top_k, num_local = sizes.num_local_experts;
  const int num_tokens = min(*args.end, sizes.num_rows);
  const auto words_of = [&](int64_t row) { return args.words + row * sizes.num_words; };
  with_histogram(args.tally, [&](auto add) {
    for_each(int64_t{sizes.num_rows} * top_k, [&](int64_t i) {
      const int64_t row = i / top_k;
      const int k = i % top_k;
      const int local = row < num_tokens ? words_of(row)[k] - sizes.rank * num_local : kNoRoute;
      const bool is_here = local >= 0 && local < num_local;
      store(args.ids, i, is_here ? local : kNoRoute);
      if (args.weights) args.weights[i] = is_here ? __int_as_float(words_of(row)[top_k + k]) : 0.f;
      if (is_here) add(local);
    });
  });
  const Scales& scales = args.scales;
  for_each(int64_t{sizes.num_rows} * sizes.num_scales, [&](int64_t i) {
    const int64_t row = i / sizes.num_scales;
    const int column = i % sizes.num_scales;
    scales.data[row * scales.row_stride + column * scales.column_stride] =
        row < num_tokens ? words_of(row)[2 * top_k + 2 + column] : 0;
  });
  if (args.tally == nullptr) return;

  int* rank_ends = args.tally + 2 * num_local;
  for_each(sizes.num_ranks, [&](int rank) {  // the rows are in the order of their source ranks
    int low = 0, high = num_tokens;
    while (low < high) {
      const int middle = low + (high - low) / 2;
      if (words_of(middle)[2 * top_k] <= rank) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    rank_ends[rank] = low;
  });
  __threadfence();
  __syncthreads();
  int* tickets = rank_ends + sizes.num_ranks;
  const bool is_last = __syncthreads_or(threadIdx.x == 0 && atomicAdd(tickets, 1) == gridDim.x - 1);
  if (!is_last || threadIdx.x >= 32) return;
  __threadfence();
  sum_counts(args);
}

__global__ void sum_over_ranks(const SumArgs args) {
  const int num_ranks = args.num_ranks, num_local = args.num_local_experts;
  const int64_t width = num_ranks * (1 + num_local);
  for_each(num_ranks + num_local, [&](int i) {
    const int* column = args.counts + i + (i < num_ranks ? 0 : args.rank * num_local);
    int sum = 0;
#pragma unroll 8
    for (int sender = 0; sender < num_ranks; ++sender) {
      sum += __ldg(column + sender * width);
      if (i < num_ranks) args.rank_prefix[sender * num_ranks + i] = sum;
    }
    if (i >= num_ranks) args.totals[i - num_ranks] = sum;
  });
}

__global__ void find_ends(const EndsArgs args) {
  for_each(args.num_local_experts, [&](int local) {
    const int count = args.counts[local];
    args.ends[local] = (local > 0 ? args.offsets[local - 1] : 0) + count;
    if (args.totals) atomicAdd(&args.totals[local], count);
  });
}

__global__ void find_origins(const OriginsArgs args) {
  const Plan& plan = args.plan;
  const auto note = [&](int64_t row, int source, int token, int k) {
    int* origin = args.origins + 3 * row;
    origin[0] = source, origin[1] = token, origin[2] = k;
  };
  for_each(plan.state->failed ? 0 : plan.state->num_visits, [&](int64_t index) {
    if (args.low_latency) {  // see VisitIndex
      const int source = (args.rank + 1 + index % args.num_ranks) % args.num_ranks;
      for (int k = 0; k < plan.top_k; ++k) {
        const int row = plan.route_rows[index * plan.top_k + k];
        if (row >= 0) note(row, source, index / args.num_ranks, k);
      }
      return;
    }
    const Visit visit = plan.visits[index];
    for (int j = 0; j < visit.num_routes; ++j) {
      const int route = visit.first_route + j;
      // The source rank's K may not be this rank's, and then neither is the number.
      note(plan.route_rows[route], visit.source, visit.token, plan.route_ids[route] % plan.top_k);
    }
  });
}

template <typename Args>
void run(void (*kernel)(Args), const Args& args, int64_t num_items, uintptr_t stream) {
  const int blocks = std::clamp<int64_t>(num_items / (2 * kThreads), 1, kMaxBlocks);
  void* pointer = const_cast<Args*>(&args);
  check(cudaLaunchKernel(reinterpret_cast<const void*>(kernel), blocks, kThreads, &pointer, 0,
                         reinterpret_cast<cudaStream_t>(stream)),
        "kernel launch");
}

}  // namespace

void launch(const CountArgs& args, int device, uintptr_t stream) {
  DeviceGuard guard(device);
  const Sizes& sizes = args.sizes;
  const size_t num_bytes = sizeof(int) * sizes.num_ranks * (1 + sizes.num_local_experts);
  check(cudaMemsetAsync(args.counts, 0, num_bytes, reinterpret_cast<cudaStream_t>(stream)),
        "clearing the counts");
  run(count, args, int64_t{sizes.num_rows} * std::max(sizes.top_k, sizes.num_ranks), stream);
}

void launch(const PackArgs& args, int device, uintptr_t stream) {
  DeviceGuard guard(device);
  run(pack, args, int64_t{args.sizes.num_rows} * args.sizes.num_words, stream);
}

void launch(const UnpackArgs& args, int device, uintptr_t stream) {
  DeviceGuard guard(device);
  const Sizes& sizes = args.sizes;
  run(unpack, args, int64_t{sizes.num_rows} * (sizes.top_k + sizes.num_scales), stream);
}

void launch(const SumArgs& args, int device, uintptr_t stream) {
  DeviceGuard guard(device);
  run(sum_over_ranks, args, args.num_ranks + args.num_local_experts, stream);
}

void launch(const EndsArgs& args, int device, uintptr_t stream) {
  DeviceGuard guard(device);
  run(find_ends, args, args.num_local_experts, stream);
}

void launch(const OriginsArgs& args, int device, uintptr_t stream) {
  DeviceGuard guard(device);
  run(find_origins, args, args.plan.num_rows, stream);
}

}  // namespace ep::deep_ep
