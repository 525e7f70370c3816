// The kernels that differ between architectures, and what each vendor's folder must provide.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "kernels/device/gpu/stream.h"
#include "kernels/gemm/gpu/gemm.h"

namespace tessera::gpu {

struct Attention;
struct BlockKernels;
struct CompressorKernels;
struct DeltaKernels;
struct ExpertKernels;
struct HcKernels;

// Portable attention: for a batch's prefill tiles and for its splits, without and with a selection.
void attend_prefill_scalar(Stream& stream, const Attention& attention);
void attend_splits_scalar(Stream& stream, const Attention& attention);
void attend_selected_scalar(Stream& stream, const Attention& attention);
void attend_selected_splits_scalar(Stream& stream, const Attention& attention);

// By default, the portable set.
struct KernelSet {
  using GemmKernel = void (*)(Stream&, const Gemm&);
  using Attend = void (*)(Stream&, const Attention&);
  using Load = double (*)(Stream&);  // Keeps the matrix units busy; returns how many operations.

  std::string name = "scalar";
  GemmKernel gemm_decode = gemm_scalar;
  GemmKernel gemm_prefill = gemm_scalar;
  Attend attend_prefill = attend_prefill_scalar;
  Attend attend_splits = attend_splits_scalar;
  // For attention with a selection: a block for each token, or with the keys split.
  Attend attend_selected = attend_selected_scalar;
  Attend attend_selected_splits = attend_selected_splits_scalar;
  // Where one of these is null, its ops use their portable kernels.
  const ExpertKernels* experts = nullptr;
  const HcKernels* hyper_connections = nullptr;
  const CompressorKernels* compressor = nullptr;
  const DeltaKernels* delta = nullptr;
  const BlockKernels* blocks = nullptr;
  Load load_f16 = nullptr;
  Load load_int8 = nullptr;
  bool has_fp8 = false;  // `gemm_prefill` multiplies Layout::kFp8 on FP8 matrix instructions.
  int shared_bytes = 48 << 10;  // Stream::shared_bytes
  bool overlap = false;         // Stream::overlap
};

// Stream::scratch has at least this much, and enough for ByteRows of the widest GEMM's input.
inline constexpr size_t kMinScratchBytes = size_t{32} << 20;

struct Card {
  std::string description;
  int multiprocessors = 0;
  double rated_bandwidth = 0;  // As in DeviceInfo.
  bool shares_host_memory = false;
  std::vector<KernelSet> kernel_sets;  // Best first; empty if this build has no code for the card.
};

Card describe_card(int index);

}  // namespace tessera::gpu
