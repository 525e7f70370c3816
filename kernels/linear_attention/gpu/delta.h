// DeltaNetOp on a GPU: the recurrence in decode, and a scan over chunks in prefill.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/attention/gpu/batch_view.h"
#include "kernels/device/device.h"
#include "kernels/device/gpu/activations.h"
#include "kernels/device/gpu/stream.h"
#include "kernels/linear_attention/delta_head.h"

namespace tessera::gpu {

// Chunks end where positions are multiples of this, and so at every checkpoint.
inline constexpr int kDeltaChunk = 32;
static_assert(kCheckpointTokens % kDeltaChunk == 0 && kChunkAlignment % kDeltaChunk == 0);

// What all of the op's kernels read.
struct Delta {
  DeltaNet net;
  DeltaInputs inputs;
  StateLayer state;
  const SpanPlace* spans = nullptr;
  const StateCheckpoint* checkpoints = nullptr;
  HalfRows out;
};

// What delta_prepare.cuh computes for each chunk without its state, row by row. A chunk's worth of
// rows before and after each array can be read.
struct DeltaWorkspace {
  static constexpr int kKeyHalves = 2 * kDeltaHeadSize;
  static constexpr int kMixHalves = 2 * kDeltaChunk;
  static constexpr size_t kMarginHalves = size_t{kDeltaChunk} * kKeyHalves;

  uint16_t* keys = nullptr;   // [key head, row]: q, then k, L2-normalised.
  uint16_t* mixes = nullptr;  // [value head, row]: its row of T, then of P; see delta_prepare.cuh.
  float* decays = nullptr;    // [value head, row]: since the chunk's start, and until its end.

  static size_t bytes(DeltaShape shape, size_t rows) {
    return 2 * sizeof(uint16_t) * kMarginHalves +
           rows * (sizeof(uint16_t) * kKeyHalves * shape.key_heads +
                   (sizeof(uint16_t) * kMixHalves + 2 * sizeof(float)) * shape.value_heads);
  }

  static DeltaWorkspace of(void* workspace, DeltaShape shape, size_t rows) {
    uint16_t* keys = static_cast<uint16_t*>(workspace) + kMarginHalves;
    uint16_t* mixes = keys + rows * kKeyHalves * shape.key_heads;
    return {keys, mixes, reinterpret_cast<float*>(mixes + rows * kMixHalves * shape.value_heads)};
  }
};

struct DeltaScan : Delta {
  DeltaWorkspace workspace;
  int span_count = 0;
  int max_chunks = 0;  // In one span.
};

// A scan keeps v, S and its results divided by this, so that f16 holds an outlier of 1e5.
inline constexpr float kDeltaScale = 32;

struct DeltaKernels {
  // Advances the spans' states, and leaves S^T q in `out`, for an L2-normalised q.
  void (*scan)(Stream&, const DeltaScan&);
};

const DeltaKernels* mma_delta();
const DeltaKernels* rdna3_delta();
const DeltaKernels* rdna4_delta();

// The whole op, a token at a time.
void step_delta(Stream& stream, const Delta& delta, int spans);
// Norms and gates what a scan left.
void finish_delta(Stream& stream, const Delta& delta);

// For the self-test: runs a fixed example on the device's present kernels, in prefill.
// The portable set answers with the recurrence, which every set decodes with.
inline constexpr DeltaShape kDeltaTestShape{2, 4};
inline constexpr int kDeltaTestTokens = 150;
void test_delta_net(Device& device, const float* noise, Activations out);

}  // namespace tessera::gpu
