// The loading warpgroup. Its first warp draws the tiles and issues the TMA loads. The other three
// work only where rows are gathered, which TMA cannot do.
#pragma once

#include "pipeline.cuh"

namespace ep::experts {

// The coordinates of a box in a ragged map. Rows from `end` on read as zeros.
__device__ inline int4 in_segment(int row, int end, int column) {
  return {column, kRaggedRows - (end - row), end, kRaggedRows};
}

// One thread's loads for one step. Each block fetches its share of b for the whole cluster.
template <Gemm kGemm>
__device__ void load_boxes(const GemmArgs& args, Tile<kGemm> tile, int step, Stage stage) {
  const Problem& problem = args.problem;
  const int depth = step * kBox, bottom = tile.bottom(problem);
  const int boxes_of_a = problem.row_index ? 0 : (tile.top(0) < bottom) + (tile.top(1) < bottom);
  arrive_expecting(stage.full(), (boxes_of_a + kBoxesOfB) * kBoxBytes);
#pragma unroll 1
  for (int box = cluster_rank(); box < kBoxesOfB; box += cluster_size()) {
    int column = tile.column(problem) + box * kBox;
    if (kGemm == kUp && box >= 2) column += second_half(problem) - 2 * kBox;
    const int4 at = kIsWeightGrad<kGemm> ? in_segment(tile.start + depth, tile.end, column)
                    : kGemm == kUp || kGemm == kDown ? int4{depth, column, tile.expert, 0}
                                                     : int4{column, depth, tile.expert, 0};
    load_box(stage.b(box), args.b_map, at, stage.full(), cluster_size());
  }
#pragma unroll 1
  for (int box = 0; box < boxes_of_a; ++box) {
    const int4 at = kIsWeightGrad<kGemm> ? in_segment(tile.start + depth, tile.end, tile.top(box))
                                         : in_segment(tile.top(box), tile.end, depth);
    load_box(stage.a(box), args.a_map, at, stage.full(), 1);
  }
}

// A warp's half of one box of a: 32 rows, whose indices its lanes hold.
template <Gemm kGemm>
class Gather {
 public:
  __device__ Gather(const Problem& problem, Tile<kGemm> tile, int warp)
      : problem_(problem), box_(warp / 2), first_(warp % 2 * 32), end_(tile.end) {
    top_ = tile.top(box_);
    is_needed_ = top_ < tile.bottom(problem);
    row_ = (kIsWeightGrad<kGemm> ? tile.start : top_) + first_ + lane_idx();
    index_ = read_index(row_);
    if (kIsWeightGrad<kGemm>) next_index_ = read_index(row_ + kBox);
  }

  __device__ void load(int step, Stage stage) {
    const int index = index_;
    if (kIsWeightGrad<kGemm>) {
      index_ = next_index_;
      next_index_ = read_index(row_ + (step + 2) * kBox);
    }
    if (is_needed_) {
      const int part = lane_idx() % 8;
      const int column = (kIsWeightGrad<kGemm> ? top_ : step * kBox) + part * 8;
      const auto* source = static_cast<const uint16_t*>(problem_.a) + column;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int row = 4 * i + lane_idx() / 8, token = __shfl_sync(kAllLanes, index, row);
        copy_async(stage.a(box_) + (first_ + row) * 128 + (part ^ row % 8) * 16,
                   source + int64_t{token} * problem_.a_columns,
                   token >= 0 && column < problem_.a_columns);
      }
    }
    arrive_after_copies(stage.full());
  }

 private:
  __device__ int read_index(int row) const {
    return problem_.row_index && row < end_ ? problem_.row_index[row] : -1;
  }

  const Problem& problem_;
  int box_, first_, end_, top_, row_, index_, next_index_;
  bool is_needed_;
};

template <Gemm kGemm>
__device__ void run_loader(const GemmArgs& args, int warp) {
  // The next tile is drawn this many steps early: enough to hide the atomic, and no more, so that
  // a busy cluster claims no tile that an idle one could begin.
  constexpr int kLead = 3;
  const Problem& problem = args.problem;
  if (warp > 0 && !problem.row_index) return;
  const bool schedules = warp == 0 && cluster_rank() == 0;
  Schedule<kGemm> schedule(problem);
  TileQueue<kGemm> queue;
  Stage stage;
  if (schedules) schedule.draw();
  while (true) {
    if (schedules) queue.post(schedule.tile());
    const Tile<kGemm> tile = queue.take();
    if (tile.expert < 0) return;
    const int num_steps = tile.num_steps(problem);
    Gather<kGemm> gather(problem, tile, warp);
#pragma unroll 1
    for (int step = 0; step < num_steps; ++step, stage.advance()) {
      if (schedules && step == max(num_steps - kLead, 0)) schedule.draw();
      stage.wait_until_empty();
      if (warp == 0 && elect_one()) load_boxes(args, tile, step, stage);
      __syncwarp();
      if (problem.row_index) gather.load(step, stage);
    }
  }
}

}  // namespace ep::experts
