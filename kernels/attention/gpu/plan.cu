// Extends the block tables, finds each row's position and page, and cuts the split-KV tiles' keys
// into splits.
//
// Work      One block, once a step: a thread for each row, then for each tile, then for each split.
#include "kernels/arch/gpu/prefix.cuh"
#include "kernels/attention/gpu/plan.h"

namespace tessera::gpu {
namespace {

constexpr int kThreads = 1024;

// The last index below `count` whose start is at most `value`. The starts rise from 0.
template <class Start>
GPU_INLINE int index_holding(int value, int count, Start start) {
  int low = 0;
  while (count > 1) {
    if (start(low + count / 2) <= value) low += count / 2;
    count -= count / 2;
  }
  return low;
}

GPU_INLINE void place_row(const BatchView& batch, const StepPlan& plan, int row) {
  const int index = index_holding(row, batch.span_count, [&](int i) { return plan.spans[i].row; });
  SpanPlace& span = plan.spans[index];
  const SpanSource source = plan.sources[index];
  const int token = row - span.row;
  const int accepted = source.accepted != nullptr ? *source.accepted : 0;
  const int position =
      (source.position != nullptr ? *source.position + source.offset : span.position) + token;
  if (token == 0) span.accepted_drafts = accepted;
  if (source.position != nullptr && token == 0) span.position = position;
  const int table = batch.table_of(span);
  plan.rows[row] = {position, batch.pages[table + position / kPageTokens], index,
                    rope_index(position, plan.images + source.first_image,
                               plan.images + source.end_image, source.rope_offset)};
  if (source.first_tile < 0) return;

  const int last_key = source.has_last_key ? position - token + source.last_key : position;
  for (int i = 0; i < batch.row_tiles(); ++i)
    plan.split_kv[source.first_tile + token * batch.row_tiles() + i] = {
        .span_row = row,
        .span_position = last_key,
        .length = last_key + 1,
        .first_query = i * kSplitKvQueries,
        .queries = min(batch.group() - i * kSplitKvQueries, int{kSplitKvQueries}),
        .page_table = table};
}

// Gives each split-KV tile its range of splits. Returns their number.
GPU_INLINE int number_splits(const BatchView& batch, const StepPlan& plan) {
  int total = 0;
  for (int first = 0; first < batch.split_kv_count; first += kThreads) {
    const int index = first + threadIdx.x;
    const bool present = index < batch.split_kv_count;
    const int splits = present ? batch.splits_at(plan.split_kv[index].span_position) : 0;
    const Prefix<int> prefix = block_prefix<kThreads>(splits);
    if (present) {
      plan.split_kv[index].begin = total + prefix.before;
      plan.split_kv[index].end = total + prefix.before + splits;
    }
    total += prefix.total;
    __syncthreads();
  }
  return total;
}

// See BatchView::packs_rows(). The nth of the rows that see the same pages takes their nth tile.
GPU_INLINE void pack_rows(const BatchView& batch, const StepPlan& plan, QueryTile& tile) {
  const int index = plan.rows[tile.span_row].span;
  if (plan.sources[index].has_last_key) return;  // A packed tile's mask is causal.
  const SpanPlace& span = plan.spans[index];
  const int own = tile.span_position;
  const auto shares_pages = [&](int position) {
    return position >= span.position && position < span.position + span.tokens &&
           position / kPageTokens == own / kPageTokens &&
           batch.first_page(position) == batch.first_page(own);
  };
  int first = own, end = own + 1;
  while (shares_pages(first - 1)) --first;
  while (shares_pages(end)) ++end;
  tile.span_row -= own - first;
  tile.span_position = first;
  tile.length = end;
  tile.first_query = (own - first) * kSplitKvQueries;
  const int left = (end - first) * batch.group() - tile.first_query;
  tile.queries = left > 0 ? min(left, int{kSplitKvQueries}) : -1;
}

GPU_INLINE QueryTile split_at(const BatchView& batch, const StepPlan& plan, int index) {
  QueryTile tile = plan.split_kv[index_holding(index, batch.split_kv_count,
                                               [&](int i) { return plan.split_kv[i].begin; })];
  const int own = index - tile.begin, splits = tile.end - tile.begin;
  const int first = batch.first_page(tile.span_position);
  const int pages = batch.pages_seen(tile.span_position);
  tile.begin = first + pages * own / splits;
  tile.end = first + pages * (own + 1) / splits;
  if (batch.packs_rows()) pack_rows(batch, plan, tile);
  return tile;
}

__global__ void __launch_bounds__(kThreads) plan_kernel(BatchView batch, StepPlan plan) {
  begin_kernel();
  for (int i = threadIdx.x; i < plan.entry_count; i += kThreads)
    plan.pages[plan.entries[i].index] = plan.entries[i].page;
  __syncthreads();
  for (int row = threadIdx.x; row < plan.row_count; row += kThreads) place_row(batch, plan, row);
  if (batch.split_kv_count == 0) return;
  __syncthreads();
  const int splits = number_splits(batch, plan);
  for (int index = threadIdx.x; index < batch.possible_splits() + batch.split_blocks;
       index += kThreads)
    plan.splits[index] = index < splits ? split_at(batch, plan, index) : QueryTile{};
}

}  // namespace

void plan_step(Stream& stream, const BatchView& batch, const StepPlan& plan) {
  stream.just_copied = false;  // This kernel reads nothing early.
  stream.launch(plan_kernel, {dim3(1), kThreads}, batch, plan);
  stream.just_copied = true;
}

}  // namespace tessera::gpu
