// Shares a step's attention among the threads. A lone token's keys are split into ranges, so that
// one long sequence with few KV heads still keeps every core busy.
#if defined(TESSERA_ATTENTION_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TESSERA_ATTENTION_INL_H
#undef TESSERA_ATTENTION_INL_H
#else
#define TESSERA_ATTENTION_INL_H
#endif

#include <algorithm>
#include <vector>

#include "kernels/cpu/kernel_set.h"
#include "kernels/cpu/simd/tile_attention-inl.h"
#include "kernels/cpu/simd/token_attention-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tessera::cpu::HWY_NAMESPACE {

class Attention {
 public:
  explicit Attention(Context& context) : context_(context) {}

  static bool supports(const HeadShape& shape) { return shape.size % kLanes == 0; }

  void run(const AttentionArgs& args) {
    plan(args.batch);
    context_.pool.run(static_cast<int>(tasks_.size()), [&](int index, int thread) HWY_ATTR {
      const Task& task = tasks_[index];
      if (task.tile->tokens > 1)
        TileAttention(args, *task.tile, task.kv_head, scratch_.of(thread)).run(context_);
      else
        attend_range(args, task, scratch_.of(thread));
    });
    context_.pool.run(static_cast<int>(merges_.size()), [&](int index, int /*thread*/) HWY_ATTR {
      merge(args, tasks_[merges_[index]]);
    });
  }

 private:
  static constexpr int kMinRangePages = 4;
  static constexpr int kMaxRanges = 16;

  struct Task {
    const QueryTile* tile;
    int kv_head;
    int range = 0;
    int ranges = 1;
    size_t partial = 0;
  };

  void plan(const CpuBatch& batch) {
    tasks_.clear();
    merges_.clear();
    size_t partials = 0;
    for (const QueryTile& tile : batch.tiles()) {
      context_.ran(tile.tokens > 1 ? "attention/simd" : "attention/simd-split");
      const int ranges = tile.tokens > 1
                             ? 1
                             : std::min(kMaxRanges, ceil_div(tile.visible_pages(), kMinRangePages));
      for (int kv_head = 0; kv_head < batch.shape().kv_heads; ++kv_head) {
        if (ranges > 1) merges_.push_back(tasks_.size());
        for (int range = 0; range < ranges; ++range)
          tasks_.push_back({&tile, kv_head, range, ranges, tile.tokens > 1 ? 0 : partials++});
      }
    }
    scratch_.reserve(context_.pool.threads(), TileAttention::scratch_floats(batch.shape().size));
    partials_.reserve(partials, Partial::floats(batch.group(), batch.shape().size));
  }

  Partial partial(const CpuBatch& batch, size_t index) {
    return {partials_.of(index), static_cast<size_t>(batch.group()),
            static_cast<size_t>(batch.shape().size)};
  }

  static float* heads_of(Tensor tensor, const CpuBatch& batch, const Task& task) {
    return row_of(tensor, task.tile->row) +
           static_cast<size_t>(task.kv_head) * batch.group() * batch.shape().size;
  }

  void attend_range(const AttentionArgs& args, const Task& task, float* scratch) {
    const Partial gathered = partial(args.batch, task.partial);
    gathered.clear();
    const int pages = task.tile->visible_pages();
    for (int page = pages * task.range / task.ranges; page < pages * (task.range + 1) / task.ranges;
         ++page) {
      context_.loaded_key_tile();
      gathered.add_page(heads_of(args.queries, args.batch, task), args.scale,
                        args.batch.find(args.cache, *task.tile, page, task.kv_head),
                        task.tile->end_slot(page), scratch);
    }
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
