// Divides a step's attention among the CPU's threads. A decoded token's keys are split into ranges
// (split-KV), so that one long sequence with few KV heads still keeps every core busy.
#if defined(TESSERA_ATTENTION_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TESSERA_ATTENTION_INL_H
#undef TESSERA_ATTENTION_INL_H
#else
#define TESSERA_ATTENTION_INL_H
#endif

#include <algorithm>
#include <vector>

#include "kernels/attention/cpu/decode-inl.h"
#include "kernels/attention/cpu/key_tiles.h"
#include "kernels/attention/cpu/prefill-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tessera::cpu::HWY_NAMESPACE {

class Attention {
 public:
  explicit Attention(Context& context) : context_(context) {}

  static bool supports(const HeadShape& shape) { return shape.size % kLanes == 0; }

  void run(const AttentionArgs& args) {
    plan(args);
    context_.pool.run(static_cast<int>(tasks_.size()), [&](int index, int thread) HWY_ATTR {
      const Task& task = tasks_[index];
      if (task.queries_in_lanes)
        TileAttention(args, *task.tile, task.kv_head, scratch_.of(thread)).run(context_);
      else
        attend_range(args, task, thread);
    });
    context_.pool.run(static_cast<int>(merges_.size()), [&](int index, int /*thread*/) HWY_ATTR {
      merge(args, tasks_[merges_[index]]);
    });
  }

 private:
  static constexpr int kMinLaneQueries = 16;
  static constexpr int kMinRangeTiles = 4;
  static constexpr int kMaxRanges = 16;

  struct Task {
    const QueryTile* tile;
    int kv_head;
    bool queries_in_lanes;
    int range = 0;
    int ranges = 1;
    size_t partial = 0;
  };

  bool decodes() const { return context_.phase == Phase::kDecode; }

  bool has_queries_in_lanes(const AttentionArgs& args) const {
    const int group = args.batch.group();
    return !decodes() && group <= kTileQueries &&
           (!selects(args.options) || group >= kMinLaneQueries);
  }

  int ranges_of(const AttentionArgs& args, const QueryTile& tile) const {
    if (!decodes()) return 1;
    return std::clamp(ceil_div(KeyTiles(args, tile, 0).count(), kMinRangeTiles), 1, kMaxRanges);
  }

  // An unsplit task accumulates in its thread's own Partial. Those come first in `partials_`.
  void plan(const AttentionArgs& args) {
    const HeadShape& shape = args.batch.shape();
    tasks_.clear();
    merges_.clear();
    size_t partials = context_.pool.threads();
    const bool in_lanes = has_queries_in_lanes(args);
    for (const QueryTile& tile : query_tiles(args)) {
      if (selects(args.options))
        context_.ran("attention/selected-simd");
      else
        context_.ran(in_lanes ? "attention/simd" : "attention/simd-split");
      const int ranges = ranges_of(args, tile);
      for (int kv_head = 0; kv_head < shape.kv_heads; ++kv_head) {
        if (ranges > 1) merges_.push_back(tasks_.size());
        for (int range = 0; range < ranges; ++range)
          tasks_.push_back({&tile, kv_head, in_lanes, range, ranges, ranges > 1 ? partials++ : 0});
      }
    }
    scratch_.reserve(context_.pool.threads(), TileAttention::scratch_floats(shape.size));
    partials_.reserve(partials, Partial::floats(args.batch.group(), shape.size));
  }

  Partial partial(const CpuBatch& batch, size_t index) {
    return {partials_.of(index), static_cast<size_t>(batch.group()),
            static_cast<size_t>(batch.shape().size)};
  }

  static float* heads_of(Tensor tensor, const CpuBatch& batch, const Task& task) {
    return row_of(tensor, task.tile->row) +
           static_cast<size_t>(task.kv_head) * (tensor.cols / batch.shape().kv_heads);
  }

  void attend_range(const AttentionArgs& args, const Task& task, int thread) {
    const int group = args.batch.group();
    const Partial gathered = partial(args.batch, task.ranges > 1 ? task.partial : thread);
    gathered.clear();
    if (task.range == 0)
      for (int head = 0; head < group; ++head)
        gathered.add_sink(head, sink_of(args.options, task.kv_head * group + head));

    float* rows = scratch_.of(thread);
    float* scales = rows + KeyTiles::scratch_floats(args.batch.shape().size);
    const KeyTiles key_tiles(args, *task.tile, task.kv_head);
    const int end = key_tiles.count() * (task.range + 1) / task.ranges;
    for (int index = key_tiles.count() * task.range / task.ranges; index < end; ++index)
      gathered.add_keys(heads_of(args.queries, args.batch, task), args.options.scale,
                        key_tiles.load(index, context_, rows), scales);
    if (task.ranges == 1) gathered.finish(heads_of(args.out, args.batch, task));
  }

  void merge(const AttentionArgs& args, const Task& first) {
    const Partial gathered = partial(args.batch, first.partial);
    for (int range = 1; range < first.ranges; ++range)
      gathered.merge(partial(args.batch, first.partial + range));
    gathered.finish(heads_of(args.out, args.batch, first));
  }

  Context& context_;
  std::vector<Task> tasks_;
  std::vector<size_t> merges_;  // The first task of each token and KV head that is split.
  Scratch scratch_, partials_;
};

}  // namespace tessera::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
