// Which NVIDIA cards there are, and which kernels each can run.
#include <fmt/format.h>

#include <cstdlib>

#include "kernels/device/cuda/kernels.h"
#include "kernels/device/gpu/kernel_set.h"
#include "kernels/device/gpu_backend.h"
#include "kernels/device/hip/kernels.h"
#include "kernels/hyper_connections/gpu/mix.h"
#include "kernels/linear_attention/gpu/delta.h"
#include "kernels/moe/cuda/expert_kernels.h"
#include "kernels/moe/cuda/grouped_gemv.h"
#include "kernels/norm/gpu/rowwise.h"
#include "kernels/sparse_attention/gpu/block_selection.h"
#include "kernels/sparse_attention/gpu/compressor.h"

namespace tessera::gpu {
namespace {

// The oldest code that starts kernels early. Beside Hopper's own set, `ampere` stands for RTX 30
// and 40 cards, which cannot. Their PTX, on a later card, would start early and not wait.
#ifdef TESSERA_HOPPER
constexpr int kOverlapVersion = 100;
#else
constexpr int kOverlapVersion = 90;
#endif

constexpr int kFp8Version = 89;  // RTX 40.

KernelSet ampere_kernels(int code_version) {
  static constexpr ExpertKernels kExperts{moe_pairwise_mma, expert_split_tiles, grouped_mma,
                                          kSmallTileTokens, kLargeExpertTile};
  static constexpr HcKernels kMmaHcKernels{.gated_mix = try_gated_mix_mma};
  return {.name = "ampere",
          .gemm_decode = gemm_decode_mma,
          .gemm_prefill = gemm_mma,
          .attend_prefill = attend_prefill_mma,
          .attend_splits = attend_splits_mma,
          .attend_selected = attend_selected_mma,
          .attend_selected_splits = attend_selected_splits_mma,
          .experts = &kExperts,
          .hyper_connections = &kMmaHcKernels,
          .compressor = mma_compressor(),
          .delta = mma_delta(),
          .blocks = mma_blocks(),
          .load_f16 = load_mma_f16,
          .load_int8 = load_mma_int8,
          .has_fp8 = code_version >= kFp8Version,
          .shared_bytes = kRtxSharedBytes,
          .overlap = code_version >= kOverlapVersion};
}

#ifdef TESSERA_HOPPER
KernelSet hopper_kernels(const cudaDeviceProp& card) {
  static constexpr ExpertKernels kExperts{moe_pairwise_mma,     expert_split_tiles, grouped_wgmma,
                                          kLargeExpertTile / 2, kLargeExpertTile,   grouped_gemv,
                                          gemv_tile_tokens};
  return {.name = "hopper",
          .gemm_decode = gemm_decode_wgmma,
          .gemm_prefill = gemm_wgmma,
          .attend_prefill = attend_prefill_wgmma,
          .attend_splits = attend_splits_hopper_mma,
          .attend_selected = attend_selected_wgmma,
          .attend_selected_splits = attend_selected_splits_hopper_mma,
          .experts = &kExperts,
          .hyper_connections = &kHopperHcKernels,
          .compressor = wgmma_compressor(),
          .delta = mma_delta(),
          .blocks = mma_blocks(),
          .load_f16 = load_wgmma,
          .has_fp8 = true,
          .shared_bytes = static_cast<int>(card.sharedMemPerBlockOptin),
          .overlap = true};
}
#endif

}  // namespace

std::string backend_name() { return "cuda"; }

Census census() {
  // Loading a kernel at its first launch would stall somebody's request.
  setenv("CUDA_MODULE_LOADING", "EAGER", /*overwrite=*/0);
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaSuccess) return {count, "no NVIDIA GPU was found"};
  if (status == cudaErrorInsufficientDriver)
    return {0, fmt::format("no NVIDIA driver for CUDA {} was found", CUDART_VERSION / 1000)};
  return {0, cudaGetErrorString(status)};
}

Card describe_card(int index) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, index), "reading the card's properties");
  int memory_khz = 0;
  check(cudaDeviceGetAttribute(&memory_khz, cudaDevAttrMemoryClockRate, index),
        "reading the card's properties");
  Card card{.description =
                fmt::format("{} (sm_{}{})", properties.name, properties.major, properties.minor),
            .multiprocessors = properties.multiProcessorCount,
            .rated_bandwidth = 1e3 * memory_khz * properties.memoryBusWidth,
            .shares_host_memory = properties.integrated != 0};
  check(cudaSetDevice(index), "selecting the device");
  const std::optional<int> code_version = current_code_version();
  if (!code_version) return card;
#ifdef TESSERA_HOPPER
  if (properties.major == 9) card.kernel_sets.push_back(hopper_kernels(properties));
#endif
  card.kernel_sets.push_back(ampere_kernels(*code_version));
#ifdef TESSERA_TEST_KERNELS
  card.kernel_sets.push_back(rdna3_kernels());
  card.kernel_sets.push_back(rdna4_kernels());
#endif
  card.kernel_sets.emplace_back();
  return card;
}

}  // namespace tessera::gpu
