// Sleep through CUDA's virtual memory: a buffer keeps its addresses while its pages come and go.
#include <cuda.h>
#include <fmt/format.h>

#include <algorithm>
#include <list>
#include <stdexcept>
#include <vector>

#include "kernels/device/copy_stream.h"
#include "kernels/device/gpu/gpu_device.h"
#include "kernels/device/gpu/gpu_sleeper.h"
#include "kernels/device/gpu_backend.h"
#include "kernels/device/host.h"
#include "kernels/device/thread_pool.h"

namespace tessera::gpu {
namespace {

// The program does not link the driver, so that it also starts where there is none.
template <class Function>
Function* driver_function(const char* name) {
  constexpr unsigned kVersion = 12000;
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, kVersion, cudaEnableDefault),
        "looking for the driver's virtual memory");
  if (function == nullptr) throw std::runtime_error(fmt::format("the driver lacks {}", name));
  return reinterpret_cast<Function*>(function);
}

struct Driver {
  decltype(&cuDeviceGetAttribute) attribute =
      driver_function<decltype(cuDeviceGetAttribute)>("cuDeviceGetAttribute");
  decltype(&cuMemGetAllocationGranularity) granularity =
      driver_function<decltype(cuMemGetAllocationGranularity)>("cuMemGetAllocationGranularity");
  decltype(&cuMemAddressReserve) reserve =
      driver_function<decltype(cuMemAddressReserve)>("cuMemAddressReserve");
  decltype(&cuMemAddressFree) unreserve =
      driver_function<decltype(cuMemAddressFree)>("cuMemAddressFree");
  decltype(&cuMemCreate) create = driver_function<decltype(cuMemCreate)>("cuMemCreate");
  decltype(&cuMemRelease) release = driver_function<decltype(cuMemRelease)>("cuMemRelease");
  decltype(&cuMemMap) map = driver_function<decltype(cuMemMap)>("cuMemMap");
  decltype(&cuMemUnmap) unmap = driver_function<decltype(cuMemUnmap)>("cuMemUnmap");
  decltype(&cuMemSetAccess) set_access =
      driver_function<decltype(cuMemSetAccess)>("cuMemSetAccess");
};

const Driver& driver() {
  static const Driver functions;
  return functions;
}

void require(CUresult result, const char* doing) {
  if (result != CUDA_SUCCESS)
    throw std::runtime_error(
        fmt::format("GPU error while {}: driver error {}", doing, static_cast<int>(result)));
}

class CudaSleeper final : public GpuSleeper {
 public:
  CudaSleeper(GpuDevice& device, int index)
      : device_(device),
        index_(index),
        stream_(device.stream().handle),
        copies_(device.open_copy_stream()) {
    properties_.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties_.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    properties_.location.id = index;
    require(driver().granularity(&page_bytes_, &properties_, CU_MEM_ALLOC_GRANULARITY_MINIMUM),
            "asking for its page size");
  }

  void set_contents(Contents contents) override { contents_ = contents; }

  Buffer try_allocate(size_t bytes) override {
    if (2 * bytes <= page_bytes_) return nullptr;
    Block fresh{.bytes = round_up(bytes, page_bytes_), .contents = contents_};
    require(driver().reserve(&fresh.address, fresh.bytes, 0, 0, 0), "reserving addresses");
    const auto block = blocks_.insert(blocks_.end(), fresh);
    const Buffer buffer(block->data(), [this, block](void* /*data*/) {
      // Unlike cudaFree(), unmapping does not wait for the kernels that use the memory.
      static_cast<void>(cudaSetDevice(index_));
      static_cast<void>(cudaStreamSynchronize(stream_));
      if (block->mapped) driver().unmap(block->address, block->bytes);
      driver().unreserve(block->address, block->bytes);
      blocks_.erase(block);
    });
    return map(*block) ? buffer : nullptr;
  }

  size_t host_bytes() const override {
    size_t bytes = 0;
    for (const Block& block : blocks_) bytes += block.lacks_copy() ? block.bytes : 0;
    return bytes;
  }

  size_t device_bytes() const override {
    size_t bytes = 0;
    for (const Block& block : blocks_) bytes += block.bytes;
    return bytes;
  }

  bool has_room_to_wake(size_t besides) const override {
    return device_bytes() + besides + kSpareBytes <= free_memory(index_);
  }

  void sleep() override {
    device_.synchronize();
    std::vector<Block*> unsaved;
    for (Block& block : blocks_)
      if (block.lacks_copy() || block.contents == Contents::kState) unsaved.push_back(&block);
    allocate_copies();
    for (const Block* block : unsaved)
      copies_->deposit(block->copy.get(), block->data(), block->bytes);
    await_copies();
    for (Block& block : blocks_) {
      require(driver().unmap(block.address, block.bytes), "freeing memory");
      block.mapped = false;
    }
  }

  // A block is copied while the later ones are mapped, of which the KV cache is the last.
  void wake() override {
    device_.stream();  // Selects it.
    for (Block& block : blocks_) {
      if (!map(block)) {
        await_copies();
        throw std::runtime_error(fmt::format("{}: out of memory", device_.info().name));
      }
      if (block.copy) copies_->fetch(block.data(), block.copy.get(), block.bytes);
    }
    await_copies();
  }

 private:
  static constexpr size_t kSpareBytes = size_t{64} << 20;  // For page tables.

  struct Block {
    CUdeviceptr address = 0;
    size_t bytes = 0;
    Contents contents = Contents::kState;
    bool mapped = false;
    Buffer copy;  // In host memory, from the first sleep on.

    void* data() const {
      return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
    }
    bool lacks_copy() const { return contents != Contents::kDisposable && !copy; }
  };

  // False if there is too little memory. The mapping alone keeps the pages.
  bool map(Block& block) const {
    CUmemGenericAllocationHandle pages = 0;
    const CUresult created = driver().create(&pages, block.bytes, &properties_, 0);
    if (created == CUDA_ERROR_OUT_OF_MEMORY) return false;
    require(created, "allocating memory");
    const CUresult mapped = driver().map(block.address, block.bytes, 0, pages, 0);
    driver().release(pages);
    require(mapped, "mapping memory");
    block.mapped = true;
    const CUmemAccessDesc access{properties_.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    require(driver().set_access(block.address, block.bytes, &access, 1), "mapping memory");
    return true;
  }

  // Touching fresh pages takes longer than copying to them, so all cores do it.
  void allocate_copies() {
    std::vector<Block*> fresh;
    for (Block& block : blocks_) {
      if (!block.lacks_copy()) continue;
      block.copy = cpu::allocate_dense(block.bytes);
      fresh.push_back(&block);
    }
    if (fresh.empty()) return;
    cpu::ThreadPool pool(cpu::Host().cores());
    pool.run(static_cast<int>(fresh.size()), [&](int task, int /*thread*/) {
      Block& block = *fresh[task];
      if (Buffer pinned = copies_->pin(block.copy, block.bytes)) block.copy = std::move(pinned);
    });
  }

  void await_copies() {
    const std::unique_ptr<Event> ended = copies_->create_event(Timing::kOff);
    ended->record();
    ended->wait();
  }

  GpuDevice& device_;
  int index_;
  StreamHandle stream_;
  std::unique_ptr<CopyStream> copies_;
  CUmemAllocationProp properties_{};
  size_t page_bytes_ = 0;
  Contents contents_ = Contents::kState;
  std::list<Block> blocks_;
};

}  // namespace

std::unique_ptr<GpuSleeper> open_sleeper(GpuDevice& device, int index) {
  int supported = 0;
  require(driver().attribute(&supported, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED,
                             index),
          "asking for virtual memory");
  return supported != 0 ? std::make_unique<CudaSleeper>(device, index) : nullptr;
}

}  // namespace tessera::gpu
