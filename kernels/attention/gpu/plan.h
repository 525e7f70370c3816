// The part of a step's plan that is made on the GPU.
#pragma once

#include <cstdint>

#include "kernels/attention/gpu/batch_view.h"
#include "kernels/device/gpu/stream.h"

namespace tessera::gpu {

struct alignas(16) SpanSource {
  const int32_t* position;  // BatchSpan::device_position
  const int32_t* accepted;  // BatchSpan::accepted
  int32_t offset;           // BatchSpan::device_offset
  int32_t first_tile;       // In BatchView::split_kv; -1 if the span has prefill tiles.
  bool has_last_key;
  int32_t last_key;  // BatchSpan::last_key
};

// The arrays of a BatchView that plan_step() writes. Of `spans`, it writes only the positions and
// the accepted drafts.
struct StepPlan {
  const SpanSource* sources = nullptr;
  SpanPlace* spans = nullptr;
  RowPlace* rows = nullptr;
  QueryTile* split_kv = nullptr;
  QueryTile* splits = nullptr;
  int row_count = 0;
};

void plan_step(Stream& stream, const BatchView& batch, const StepPlan& plan);

}  // namespace tessera::gpu
