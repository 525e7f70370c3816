// mbarriers in shared memory, and the bulk copies (cp.async.bulk) that signal them.
#pragma once

#include "kernels/arch/gpu/intrinsics.cuh"

namespace tessera::gpu {

// Whether the target being compiled uses bulk copies (TMA). Plain sm_90 does not, so that an H100
// can run Blackwell's mix of features.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool kHasBulkCopies = true;
#else
constexpr bool kHasBulkCopies = false;
#endif

// Makes this thread's ordinary writes to shared memory visible to TMA and wgmma.
GPU_INLINE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// An mbarrier. A phase ends when all its arrivals, and all the bytes that they announced, are in.
class Barrier {
 public:
  GPU_INLINE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals)
                 : "memory");
  }

  GPU_INLINE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  GPU_INLINE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  // Arrives once this thread's copy_async()s so far have landed.
  GPU_INLINE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address())
                 : "memory");
  }

  GPU_INLINE void wait(uint32_t parity) {
    asm volatile(
        "{ .reg .pred done; again: "
#if __CUDA_ARCH__ >= 900
        "mbarrier.try_wait"
#else
        "mbarrier.test_wait"
#endif
        ".parity.shared::cta.b64 done, [%0], %1; @!done bra again; }" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

  GPU_INLINE uint32_t address() const { return shared_address(&state_); }

 private:
  uint64_t state_;
};

GPU_INLINE void copy_bulk(void* shared, const void* global, int bytes, Barrier& done) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(shared)),
      "l"(global), "r"(bytes), "r"(done.address())
      : "memory");
}

// An L2 policy for bytes that a step reads once. Without it they push out the kernels' code and
// parameters, which every launch then fetches from memory. Do not give it to cp.async: CUDA 13.0
// assembles that into an illegal instruction where a part of the address is uniform.
GPU_INLINE uint64_t evict_first() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

// copy_bulk() under that policy.
GPU_INLINE void stream_bulk(void* shared, const void* global, int bytes, Barrier& done) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], "
      "[%1], %2, [%3], %4;" ::"r"(shared_address(shared)),
      "l"(global), "r"(bytes), "r"(done.address()), "l"(evict_first())
      : "memory");
}

// Brings bytes into L2. Unlike with prefetch(), they must exist.
GPU_INLINE void prefetch_bulk(const void* global, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(global),
               "r"(bytes), "l"(evict_first())
               : "memory");
}

}  // namespace tessera::gpu
