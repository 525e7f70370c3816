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
  int32_t rope_offset;
  int32_t first_image, end_image;  // In StepPlan::images.
};

// A new entry of BatchView::pages.
struct TableEntry {
  int32_t index, page;
};

// The arrays of a BatchView that plan_step() writes. Of `spans`, it writes only the positions and
// the accepted drafts.
struct StepPlan {
  const SpanSource* sources = nullptr;
  const ImageRange* images = nullptr;
  const TableEntry* entries = nullptr;
  int entry_count = 0;
  int32_t* pages = nullptr;
  SpanPlace* spans = nullptr;
  RowPlace* rows = nullptr;
  QueryTile* split_kv = nullptr;
  QueryTile* splits = nullptr;
  int row_count = 0;
};

void plan_step(Stream& stream, const BatchView& batch, const StepPlan& plan);

}  // namespace tessera::gpu
