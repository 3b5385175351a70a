// Equal blocks of device memory, one from each rank, side by side in this process's address space.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

namespace ep {

enum class Sharing { kNone, kFileDescriptor, kFabric };

struct OutOfMemory : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A block lives for as long as any process maps it, so a rank may leave while others still read.
// Nothing is freed but by release(): a destructor could run under a kernel or a captured graph.
class Mapping {
 public:
  // Allocates and maps this rank's block, of at least `bytes`.
  Mapping(int device, int rank, int num_ranks, size_t bytes, Sharing sharing);

  int export_file_descriptor() const;
  std::string export_fabric_handle() const;
  void map_file_descriptor(int rank, int descriptor);
  void map_fabric_handle(int rank, const std::string& handle);
  void release();

  uintptr_t address() const { return address_; }
  size_t block_bytes() const { return block_bytes_; }

 private:
  void import(int rank, void* shared, CUmemAllocationHandleType type);
  void map(int rank, CUmemGenericAllocationHandle handle);

  int device_, num_ranks_;
  size_t block_bytes_ = 0;
  CUdeviceptr address_ = 0;
  std::vector<CUmemGenericAllocationHandle> handles_;  // this rank's first
  std::vector<CUdeviceptr> mapped_;
};

}  // namespace ep
