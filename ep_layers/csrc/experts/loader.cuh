// The loading warpgroup, in which each warp has one job. A warp that did two would need longer for
// a step than the MMAs do.
//
//   warp 0     issues the TMA loads
//   warp 1, 2  gather the rows of a, which TMA cannot do; idle if nothing is gathered
//   warp 3     in the cluster's first block, draws the tiles
#pragma once

#include "joins.cuh"
#include "pipeline.cuh"

namespace ep::experts {

// The coordinates of a box in a ragged map. Rows from `end` on read as zeros.
__device__ inline int4 in_segment(int row, int end, int column) {
  return {column, kRaggedRows - (end - row), end, kRaggedRows};
}

// The last two coordinates of a tile's matrix in the map of b.
template <Gemm kGemm>
__device__ int2 matrix_of(const Problem& problem, Tile<kGemm> tile) {
  if (kIsWeightGrad<kGemm> || !problem.table) return {tile.expert, 0};
  const int64_t distance = problem.table[tile.expert];
  return {uniform(distance & ((1 << kNearBits) - 1)), uniform(distance >> kNearBits)};
}

// In place of a step's TMA loads: leaves the stage to an epilogue (fp8_boxes.cuh).
__device__ inline void pass_on_empty(Stage& stage) {
  stage.wait_until_empty();
  arrive(stage.full(), lane_idx() == 0);
  __syncwarp();
  stage.advance();
}

// The next tile is asked for this many steps early: enough to hide the draw, and no more, so that a
// busy cluster claims no tile that an idle one could begin.
constexpr int kAskingLead = 4;

// Each block fetches its share of b for the whole cluster. Two FP8 values count as one element.
template <Gemm kGemm, int kClusterSize, bool kIsFp8 = false, bool kLends = false>
__device__ void load_by_tma(const GemmArgs& args) {
  constexpr int kShare = kBoxesOfB / kClusterSize;
  const Problem& problem = args.problem;
  const int first_box = cluster_rank() * kShare;
  TileQueue<kGemm> queue;
  Stage stage;
  int last_expert = -1;
  for (Tile<kGemm> tile; (tile = queue.take()).expert >= 0; last_expert = tile.expert) {
    if (kMayFollow<kGemm> && problem.landed && tile.expert != last_expert) fence_proxy_global();
    const int num_steps = tile.num_steps(problem), bottom = tile.bottom(problem);
    const int tops[2] = {tile.top(0), tile.top(1)};
    const int boxes = (tops[0] < bottom) + (tops[1] < bottom);
    int columns[kShare];
#pragma unroll
    for (int i = 0; i < kShare; ++i) {
      columns[i] = tile.column(problem) + (first_box + i) * kBox;
      if (kGemm == kUp && first_box + i >= 2) columns[i] += second_half(problem) - 2 * kBox;
    }
    const int asking_step = cluster_rank() == 0 ? max(num_steps - kAskingLead, 0) : -1;
    // `matrix` has the last two coordinates of the expert's matrix in `b_map`.
    const auto load = [&](const CUtensorMap& a_map, int boxes_of_a, const CUtensorMap& b_map,
                          int2 matrix, int count, int asks_at) {
#pragma unroll 1
      for (int step = 0; step < count; ++step, stage.advance()) {
        const int depth = step * kBox, row = tile.start + depth;
        stage.wait_until_empty();
        if (elect_one()) {
          arrive_expecting(stage.full(), (boxes_of_a + kBoxesOfB) * kBoxBytes);
#pragma unroll
          for (int i = 0; i < kShare; ++i) {
            const int4 at = kIsWeightGrad<kGemm> ? in_segment(row, tile.end, columns[i])
                            : kIsFp8 || kGemm == kUp || kGemm == kDown
                                ? int4{depth, columns[i], matrix.x, matrix.y}
                                : int4{columns[i], depth, matrix.x, matrix.y};
            load_box<kClusterSize>(stage.b(first_box + i), b_map, at, stage.full());
          }
#pragma unroll
          for (int box = 0; box < 2; ++box) {
            const int4 at = kIsWeightGrad<kGemm> ? in_segment(row, tile.end, tops[box])
                                                 : in_segment(tops[box], tile.end, depth);
            if (box < boxes_of_a) load_box<1>(stage.a(box), a_map, at, stage.full());
          }
          if (step == asks_at) queue.ask();
        }
        __syncwarp();
      }
    };
    const int main_steps = tile.num_main_steps(problem);
    load(args.a_map, problem.row_index ? 0 : boxes, args.b_map, matrix_of(problem, tile),
         main_steps, asking_step);
    if constexpr (kLends) pass_on_empty(stage);
    if constexpr (!kIsWeightGrad<kGemm> && !kIsFp8) {
      load(args.thin_a_map, boxes, args.thin_b_map, {tile.expert, 0}, num_steps - main_steps,
           asking_step - main_steps);
    }
  }
}

// In both kinds of gather, eight lanes copy a row's 128 bytes into the swizzle that TMA would give
// them, so one instruction covers four rows. Beside running MMAs, a warp issues only about one
// arithmetic instruction in five cycles, so the loops over steps must be short.
//
// An aborted dispatch leaves indices of -1, which must not become addresses.
//
// This is where a lane's part of rows 4i to 4i + 3 lies in a box.
__device__ inline uint32_t place_in_box(int i) {
  const uint32_t row = lane_idx() / 8 + i % 2 * 4;
  return i / 2 * 1024 + row * 128 + (lane_idx() % 8 ^ row) * 16;
}

// A warp takes one box, whose rows are the same in every step. Past the segment's end they repeat
// its last row, since their results are dropped.
template <Gemm kGemm>
__device__ void gather_same_rows(const Problem& problem, int box) {
  constexpr int kCopies = kBox / 4;
  const int first_column = lane_idx() % 8 * 8;
  TileQueue<kGemm> queue;
  Stage stage;
  for (Tile<kGemm> tile; (tile = queue.take()).expert >= 0;) {
    const int num_steps = tile.num_main_steps(problem), top = tile.top(box);
    const uint16_t* sources[kCopies];
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const int64_t row =
          max(problem.row_index[min(top + 4 * i + lane_idx() / 8, tile.end - 1)], 0);
      sources[i] =
          static_cast<const uint16_t*>(problem.a) + (row * problem.a_columns + first_column);
    }
#pragma unroll 1
    for (int step = 0; step < num_steps; ++step, stage.advance()) {
      const bool has_columns = first_column + step * kBox < problem.a_columns;
      stage.wait_until_empty();
      if (top < tile.end) {
#pragma unroll
        for (int i = 0; i < kCopies; ++i) {
          copy_async(stage.a(box) + place_in_box(i), sources[i], has_columns);
        }
      }
      arrive_after_copies(stage.full());
#pragma unroll
      for (const uint16_t*& source : sources) move_on(source, 2 * kBox);
    }
    // TMA loads all of the thin pair, but the stages' barriers count on this warp too.
#pragma unroll 1
    for (int step = num_steps; step < tile.num_steps(problem); ++step, stage.advance()) {
      stage.wait_until_empty();
      arrive_after_copies(stage.full());
    }
  }
}

// In a weight gradient each step has new rows. A warp takes half of them, in both boxes. A row is
// known by its distance from the first in 16-byte vectors, which gives its address in one
// instruction.
template <Gemm kGemm>
__device__ void gather_new_rows(const Problem& problem, int half) {
  constexpr int kCopies = kBox / 2 / 4, kBatch = 4;
  const uint32_t pitch = problem.a_columns / 8;
  TileQueue<kGemm> queue;
  Stage stage;
  for (Tile<kGemm> tile; (tile = queue.take()).expert >= 0;) {
    const int column = tile.top(0) + lane_idx() % 8 * 8;
    const uint4* first = static_cast<const uint4*>(problem.a) + column / 8;
    const bool has_all_columns = tile.top(1) + kBox <= problem.a_columns;
    // An index comes back behind the rows that were asked for before it, so the indices are read a
    // batch of steps early.
    int row = tile.start + half * 32 + lane_idx(), later[kBatch];
    const auto read_later = [&] {
#pragma unroll
      for (int i = 0; i < kBatch; ++i, row += kBox) {
        later[i] = row < tile.end ? problem.row_index[row] : 0;
      }
    };
    read_later();
    int rows_left = tile.end - tile.start - half * 32;
#pragma unroll 1
    for (int steps_left = tile.num_steps(problem); steps_left > 0; steps_left -= kBatch) {
      uint32_t distances[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) distances[i] = max(later[i], 0) * pitch;
#pragma unroll 1
      for (int step = 0; step < min(steps_left, kBatch);
           ++step, stage.advance(), rows_left -= kBox) {
        if (step == 0) read_later();  // any sooner, the compiler would wait for it above
        const uint4* sources[kCopies];
#pragma unroll
        for (int i = 0; i < kCopies; ++i) {
          sources[i] =
              vector_at(first, __shfl_sync(kAllLanes, distances[0], 4 * i + lane_idx() / 8));
        }
#pragma unroll
        for (int i = 0; i + 1 < kBatch; ++i) distances[i] = distances[i + 1];
        const auto copy = [&](bool is_whole) {
#pragma unroll
          for (int i = 0; i < 2 * kCopies; ++i) {
            const int box = i % 2;
            const bool exists =
                i / 2 * 4 + lane_idx() / 8 < rows_left && column + box * kBox < problem.a_columns;
            copy_async(stage.a(box) + half * 32 * 128 + place_in_box(i / 2),
                       sources[i / 2] + box * 8, is_whole || exists);
          }
        };
        stage.wait_until_empty();
        has_all_columns&& rows_left >= 32 ? copy(true) : copy(false);
        arrive_after_copies(stage.full());
      }
    }
  }
}

template <Gemm kGemm>
__device__ void draw_tiles(const Problem& problem) {
  Schedule<kGemm> schedule(problem);
  TileQueue<kGemm> queue;
  LandedGroups landed(problem);
  Yielding yielding(problem);
  if (kMayFollow<kGemm>) landed.wait_for_plan();
  for (bool ends = false;;) {
    const Tile<kGemm> tile = ends ? Tile<kGemm>{-1} : schedule.draw();
    if (tile.expert >= 0) {
      if (kMayFollow<kGemm>) landed.wait_for(tile.expert);
      if (kMayLead<kGemm>) ends = yielding.ends_with(tile, schedule.last_number());
      if (kMayFollow<kGemm> || kMayLead<kGemm>) delay_at_random(problem.max_delay_ns);
    }
    queue.post(tile);
    if (tile.expert < 0) return;
    queue.wait_until_asked();
  }
}

template <Gemm kGemm>
__device__ void run_loader(const GemmArgs& args, int warp) {
  if (warp == 0) {
    cluster_size() == 1 ? load_by_tma<kGemm, 1>(args) : load_by_tma<kGemm, 2>(args);
  } else if (warp <= 2) {
    if (!args.problem.row_index) return;
    if constexpr (kIsWeightGrad<kGemm>) {
      gather_new_rows<kGemm>(args.problem, warp - 1);
    } else {
      gather_same_rows<kGemm>(args.problem, warp - 1);
    }
  } else if (cluster_rank() == 0) {
    draw_tiles<kGemm>(args.problem);
  }
}

}  // namespace ep::experts
