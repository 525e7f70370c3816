#include "kernels/attention/gpu/batch.h"

#include <fmt/format.h>

#include <algorithm>
#include <stdexcept>

#include "kernels/attention/gpu/attention.h"
#include "kernels/attention/spans.h"
#include "kernels/device/gpu/gpu_device.h"

namespace tessera::gpu {
namespace {

// Up to so many new entries of a block table travel with the plan, which saves them a copy.
constexpr int kPlannedEntries = 8;

int key_tiles(const QueryTile& tile) { return tile.end - tile.begin; }

template <class T>
T* allocate_array(Device& device, size_t count, Buffer& owner) {
  owner = device.allocate(sizeof(T) * count);
  return static_cast<T*>(owner.get());
}

}  // namespace

GpuBatch::GpuBatch(GpuDevice& device, HeadShape shape, BatchLimits limits)
    : device_(device),
      limits_(limits),
      max_blocks_(ceil_div(12 * device.stream().multiprocessors, shape.kv_heads)),
      view_{.shape = shape} {
  if (!has_head_size(shape.size))
    throw std::runtime_error(fmt::format(
        "attention on a GPU needs a head size of 64, 128, 256 or 512, not {}", shape.size));
  const int split_kv = std::max(limits.spans, limits.decode_rows) * view_.row_tiles();
  // A run may end with a short tile, and with images, every token may be a run.
  const int prefill = limits.rows + limits.rows * view_.group() / kPrefillQueries;
  // One row should put two blocks on each multiprocessor, or one if that already takes many splits.
  const int multiprocessors = device.stream().multiprocessors;
  const int longest = shape.window > 0 ? shape.window + kPageTokens : limits.context;
  view_.max_splits = std::clamp(2 * multiprocessors / shape.kv_heads, 1,
                                std::min({multiprocessors, kMaxKvSplits, pages_for(longest)}));
  // Longer splits suit wide batches, if a lone row still has enough of them.
  view_.min_split_pages = shape.size <= 128 ? 2 : 1;
  view_.split_kv_queries = std::min(view_.group(), kSplitKvQueries);
  const size_t splits = static_cast<size_t>(split_kv) * view_.max_splits;
  const size_t tables = size_t{shape.window > 0 ? 2U : 1U} * limits.spans;
  view_.pages = plan_.pages =
      allocate_array<int32_t>(device, tables * pages_for(limits.context), tables_);
  view_.rows = plan_.rows = allocate_array<RowPlace>(device, limits.rows, rows_);
  view_.split_kv = plan_.split_kv = allocate_array<QueryTile>(device, split_kv, split_kv_);
  view_.splits = plan_.splits =
      allocate_array<QueryTile>(device, splits + std::max(max_blocks_, view_.max_splits), splits_);
  view_.partial = allocate_array<float>(
      device, splits * shape.kv_heads * view_.split_kv_queries * partial_floats(shape.size),
      partial_);
  uploaded_ = device.allocate(
      sizeof(QueryTile) * prefill + (sizeof(SpanPlace) + sizeof(SpanSource)) * limits.spans +
      sizeof(StateCheckpoint) * (limits.spans + limits.rows / kCheckpointTokens) +
      sizeof(ImageRange) * limits.rows + sizeof(TableEntry) * kPlannedEntries * tables);
}

TileCounts GpuBatch::assign(std::span<const BatchSpan> spans) {
  check_spans(spans, view_.shape, limits_, device_.stream().phase);
  spans_.clear();
  sources_.clear();
  checkpoints_.clear();
  images_.clear();
  entries_.clear();
  prefill_.clear();
  view_.longest_span = view_.longest_sequence = view_.split_kv_count = plan_.row_count = 0;
  visited_ = 0;
  int64_t held = 0;
  for (const BatchSpan& span : spans) {
    add_span(span);
    held += pages_for(span.position + span.tokens);
  }
  if (device_.stream().decodes()) {
    view_.longest_sequence = limits_.context;
    if (view_.longest_span > 1) pad_ragged_spans();
  }
  std::ranges::stable_sort(prefill_, std::greater{}, key_tiles);
  upload();
  plan_step(device_.stream(), view_, plan_);
  return {visited_, (view_.prefill_count + view_.split_kv_count) * held - visited_};
}

// Writes a span's new entries to block table number `table`. Returns where that table starts.
int GpuBatch::extend_table(const BatchSpan& span, std::span<const int32_t> pages, int table) {
  const int start = table * pages_for(limits_.context);
  const auto count =
      std::min<ptrdiff_t>(std::ssize(pages), pages_for(span.max_length()) - span.first_page);
  if (count > kPlannedEntries)
    device_.upload(plan_.pages + start + span.first_page, pages.data(), sizeof(int32_t) * count);
  else
    for (int i = 0; i < count; ++i) entries_.push_back({start + span.first_page + i, pages[i]});
  return start;
}

void GpuBatch::add_span(const BatchSpan& span) {
  const int slot = span.slot.value_or(spans_.size());
  const auto first_checkpoint = static_cast<int32_t>(checkpoints_.size());
  checkpoints_.insert(checkpoints_.end(), span.checkpoints.begin(), span.checkpoints.end());
  spans_.push_back(
      {.row = plan_.row_count,
       .position = span.position,
       .tokens = span.tokens,
       .page_table = extend_table(span, span.pages, slot),
       .window_table =
           view_.shape.window > 0 ? extend_table(span, span.window_pages, limits_.spans + slot) : 0,
       .state = span.state,
       .first_checkpoint = first_checkpoint,
       .end_checkpoint = static_cast<int32_t>(checkpoints_.size()),
       .log_slot = slot,
       .drafts = span.drafts});
  plan_.row_count += span.tokens;
  view_.longest_span = std::max(view_.longest_span, span.tokens);
  view_.longest_sequence = std::max(view_.longest_sequence, span.max_length());

  const bool split_kv = device_.stream().decodes();
  const auto first_image = static_cast<int32_t>(images_.size());
  images_.insert(images_.end(), span.images.begin(), span.images.end());
  sources_.push_back({span.device_position, span.accepted, span.device_offset,
                      split_kv ? view_.split_kv_count : -1, span.last_key.has_value(),
                      span.last_key.value_or(0), span.rope_offset, first_image,
                      static_cast<int32_t>(images_.size())});
  if (!split_kv)
    return for_each_run(span, [&](int first, int end, bool bidirectional) {
      add_prefill_tiles(spans_.back(), first, end, bidirectional);
    });
  view_.split_kv_count += span.tokens * view_.row_tiles();
  for (int token = 0; token < span.tokens; ++token)
    visited_ += int64_t{view_.row_tiles()} *
                view_.pages_seen(span.position + span.last_key.value_or(token));
}

// For the tokens at the positions in [first, end).
void GpuBatch::add_prefill_tiles(const SpanPlace& span, int first, int end, bool bidirectional) {
  const int group = view_.group(), queries = (end - span.position) * group;
  const auto position_of = [&](int query) { return span.position + query / group; };
  for (int query = (first - span.position) * group; query < queries; query += kPrefillQueries) {
    const int count = std::min(kPrefillQueries, queries - query);
    prefill_.push_back({.span_row = span.row,
                        .span_position = span.position,
                        .length = span.position + span.tokens,
                        .first_query = query,
                        .queries = count,
                        .page_table = view_.table_of(span),
                        .begin = view_.first_page(position_of(query)),
                        .end = pages_for(bidirectional ? end : position_of(query + count - 1) + 1),
                        .sees_to = bidirectional ? end : 0});
    visited_ += key_tiles(prefill_.back());
  }
}

// Makes the view depend on the number of rows alone. The empty spans start after the last row, so
// no row is placed in one.
void GpuBatch::pad_ragged_spans() {
  view_.longest_span = plan_.row_count;
  spans_.resize(std::min(plan_.row_count, limits_.spans), {.row = plan_.row_count});
  sources_.resize(spans_.size());
}

// One copy. In decode, every address depends on the number of spans alone, as a graph needs.
void GpuBatch::upload() {
  packed_.clear();
  const auto pack = [&]<class T>(const std::vector<T>& items) {
    auto* target = reinterpret_cast<T*>(static_cast<uint8_t*>(uploaded_.get()) + packed_.size());
    const auto* bytes = reinterpret_cast<const uint8_t*>(items.data());
    packed_.insert(packed_.end(), bytes, bytes + items.size() * sizeof(T));
    return target;
  };
  view_.prefill = pack(prefill_);
  view_.host_prefill = prefill_.data();
  view_.spans = plan_.spans = pack(spans_);
  plan_.sources = pack(sources_);
  view_.checkpoints = pack(checkpoints_);
  plan_.images = pack(images_);
  plan_.entries = pack(entries_);
  plan_.entry_count = static_cast<int>(entries_.size());
  view_.span_count = static_cast<int>(spans_.size());
  view_.prefill_count = static_cast<int>(prefill_.size());
  view_.split_blocks = std::min(view_.possible_splits(), std::max(max_blocks_, view_.max_splits));
  device_.upload(uploaded_.get(), packed_.data(), packed_.size());
}

}  // namespace tessera::gpu
