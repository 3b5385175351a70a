// What tests and benchmarks may add to a kernel: random delays, and a record of the link's use.
#pragma once

#include <cstdint>

namespace ep {

// Time is cut into bins, which are used in a ring.
struct LinkTimeline {
  static constexpr int kBinNs = 128, kNumBins = 1 << 18;
  uint64_t began, ended;   // the last kernel
  uint8_t busy[kNumBins];  // 1: a load from another rank, or a store to one, was in flight
};

struct Probe {
  LinkTimeline* timeline;  // or null
  int max_delay_ns;
};

}  // namespace ep
