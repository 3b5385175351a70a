// One-instruction wrappers.
#pragma once

#include <cstdint>

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
#define EP_HAS_TMA 1
#else
#define EP_HAS_TMA 0
#endif

namespace ep {

constexpr uint32_t kAllLanes = 0xffffffff;

__device__ inline int lane_idx() { return threadIdx.x % 32; }
__device__ inline int warp_idx() { return threadIdx.x / 32; }

template <typename T>
__host__ __device__ constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

template <typename T>
__host__ __device__ constexpr T round_up(T a, T b) {
  return ceil_div(a, b) * b;
}

template <typename T>
__device__ T* broadcast(T* pointer, int lane) {
  return reinterpret_cast<T*>(__shfl_sync(kAllLanes, reinterpret_cast<uintptr_t>(pointer), lane));
}

template <typename T>
__device__ T inclusive_sum(T value) {
  for (int step = 1; step < 32; step *= 2) {
    const T below = __shfl_up_sync(kAllLanes, value, step);
    if (lane_idx() >= step) value += below;
  }
  return value;
}

// Has the compiler work out an address here, and not where it is used.
template <typename T>
__device__ T* settled(T* pointer) {
  asm volatile("" : "+l"(pointer));
  return pointer;
}

__device__ inline uint64_t now_ns() {
  uint64_t time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time)::"memory");
  return time;
}

__device__ inline void prefetch(const void* address) {
  asm volatile("prefetch.L1 [%0];" ::"l"(address));
}

// Whether a load is its bytes' last. They then leave the L2 cache first, and rows that are still on
// their way stay in it. kInBuffer: they may be in shared memory, and no other rank writes them.
enum Use { kMayReuse, kLastUse, kInBuffer };

template <Use kUse, typename T>
__device__ T load_row_part(const T* address) {
  if constexpr (kUse == kInBuffer) return *address;
  return kUse == kLastUse ? __ldcs(address) : __ldcg(address);
}

__device__ inline void fence_gpu() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }
__device__ inline void fence_system() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

__device__ inline uint32_t load_acquire_gpu(const uint32_t* address) {
  uint32_t value;
  asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
  return value;
}

__device__ inline void store_release_gpu(uint32_t* address, uint32_t value) {
  asm volatile("st.release.gpu.u32 [%0], %1;" ::"l"(address), "r"(value) : "memory");
}

__device__ inline void store_relaxed_gpu(uint32_t* address, uint32_t value) {
  asm volatile("st.relaxed.gpu.u32 [%0], %1;" ::"l"(address), "r"(value) : "memory");
}

__device__ inline uint32_t add_acquire_release_gpu(uint32_t* address, uint32_t value) {
  asm volatile("atom.acq_rel.gpu.add.u32 %0, [%1], %0;" : "+r"(value) : "l"(address) : "memory");
  return value;
}

__device__ inline void add_relaxed_gpu(int64_t* address, int64_t value) {
  asm volatile("red.relaxed.gpu.global.add.u64 [%0], %1;" ::"l"(address), "l"(value));
}

__device__ inline uint64_t load_relaxed_system(const uint64_t* address) {
  uint64_t value;
  asm volatile("ld.relaxed.sys.u64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
  return value;
}

__device__ inline uint64_t load_acquire_system(const uint64_t* address) {
  uint64_t value;
  asm volatile("ld.acquire.sys.u64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
  return value;
}

__device__ inline void store_release_system(uint64_t* address, uint64_t value) {
  asm volatile("st.release.sys.u64 [%0], %1;" ::"l"(address), "l"(value) : "memory");
}

// For a kernel that may be launched before its predecessor on the stream has ended: waits for that,
// which makes its writes visible.
__device__ inline void follow_previous_kernel() {
#if EP_HAS_TMA
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets such a kernel be launched, once every block of this one has called this or ended.
__device__ inline void allow_next_kernel() {
#if EP_HAS_TMA
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// The rest needs sm_90, so only code that is compiled for it may call these.

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Orders this thread's ordinary accesses with its bulk copies. Naming the state space spares a
// fence across the GPU.
__device__ inline void fence_proxy_global() {
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

__device__ inline void fence_proxy_shared() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ inline void barrier_init(uint64_t* barrier, int count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(count)
               : "memory");
}

__device__ inline void barrier_arrive(uint64_t* barrier, uint32_t expected_bytes) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
      "r"(expected_bytes)
      : "memory");
}

__device__ inline bool barrier_try_wait(uint64_t* barrier, uint32_t parity) {
  uint32_t done;
  asm volatile(
      "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; "
      "selp.u32 %0, 1, 0, p; }"
      : "=r"(done)
      : "r"(shared_address(barrier)), "r"(parity)
      : "memory");
  return done;
}

template <Use kUse>
__device__ void bulk_load(void* shared, const void* global, uint32_t bytes, uint64_t* barrier) {
  if constexpr (kUse == kLastUse) {
    asm volatile(
        "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0; "
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
        "[%0], [%1], %2, [%3], policy; }" ::"r"(shared_address(shared)),
        "l"(global), "r"(bytes), "r"(shared_address(barrier))
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes "
        "[%0], [%1], %2, [%3];" ::"r"(shared_address(shared)),
        "l"(global), "r"(bytes), "r"(shared_address(barrier))
        : "memory");
  }
}

__device__ inline void bulk_store(void* global, const void* shared, uint32_t bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(global),
               "r"(shared_address(shared)), "r"(bytes)
               : "memory");
}

__device__ inline void bulk_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// This thread's bulk stores have read their shared memory, but may not have landed.
__device__ inline void bulk_wait_read() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// This thread's bulk stores have landed.
__device__ inline void bulk_wait() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

}  // namespace ep
